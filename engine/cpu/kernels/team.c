// Starts a team on threads that the host program lends.

#include "team.h"

StartThreads *start_threads;

typedef struct {
    Team team;
    Job *job;
    void *arguments;
    int threads;
    _Atomic int joined;
} Start;

static void join(void *shared) {
    Start *start = shared;
    Member member = {.team = &start->team, .thread = start->joined++, .threads = start->threads};
    start->job(member, start->arguments);
}

void run_team(int threads, Job *job, void *arguments) {
    Start start = {.job = job, .arguments = arguments, .threads = MIN(threads, MAX_THREADS)};
    start_threads(join, &start, start.threads, 0);
}
