// Shares a series of loops among threads. There are no barriers, which would wait for every thread, even
// one that has lost its core to the event loop.
//
// A loop ends when its tasks are done, whoever did them, and a late thread skips the loops it missed.
// So a loop's task count must be known before the team starts.
#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "simd.h"

#define MAX_THREADS 256
#define SPINS 4096
#define TASKS_A_THREAD 4  // A loop needs about so many for threads to make up for a slow one.

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t value;
} Counter;

// A thread starts each loop on a range of its own, which keeps its reads sequential, then helps others.
typedef struct {
    Counter finished;
    Counter claims[MAX_THREADS];  // For each range: a loop's number, and below it 32 bits of tasks taken.
} Team;

typedef struct {
    Team *team;
    int thread, threads;
    int64_t loop, due;      // `due` is how many tasks the loops so far have held.
    int ranges_done, done;  // In this loop.
} Member;

// Calls `job` once on each of up to `threads` threads, and returns when all calls have.
typedef void Job(Member member, void *arguments);
void run_team(int threads, Job *job, void *arguments);

// Where the threads come from. The host program sets it, to a function like OpenMP's `GOMP_parallel`.
typedef void StartThreads(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
extern StartThreads *start_threads;

static void finish_loop(Member *member, int tasks) {
    _Atomic int64_t *finished = &member->team->finished.value;
    if (member->done) *finished += member->done;
    member->due += tasks, member->loop++, member->ranges_done = member->done = 0;
    // A long wait means that the thread with the last task needs a core.
    for (int64_t tries = 0; *finished < member->due; tries++)
        if (tries >= SPINS) sched_yield();
}

// The member's next task, or -1 once all of the loop's tasks are done.
static int next_task(Member *member, int tasks) {
    for (; member->ranges_done < member->threads; member->ranges_done++) {
        int64_t range = (member->thread + member->ranges_done) % member->threads;
        int first = tasks * range / member->threads, size = tasks * (range + 1) / member->threads - first;
        _Atomic int64_t *claims = &member->team->claims[range].value;
        int64_t fresh = member->loop << 32, seen = *claims;
        for (int64_t taken; (taken = MAX(seen - fresh, 0)) < size;)
            if (atomic_compare_exchange_weak(claims, &seen, fresh + taken + 1))
                return member->done++, first + taken;
    }
    finish_loop(member, tasks);
    return -1;
}

#define SHARED_FOR(member, task, tasks) for (int task; (task = next_task(member, tasks)) >= 0;)

// The items from `first` up to `end`.
typedef struct {
    int first, end;
} ItemRange;

// The member's next `size` items, or fewer at the end. It is empty once all `items` are done.
INLINE ItemRange next_chunk(Member *member, int items, int size) {
    int task = next_task(member, (items + size - 1) / size);
    return task < 0 ? (ItemRange){0, 0} : (ItemRange){task * size, MIN(items, (task + 1) * size)};
}

#define SHARED_CHUNKS(member, chunk, items, size) \
    for (ItemRange chunk; (chunk = next_chunk(member, items, size)).end;)
