// Calls the kernels under qemu-user for emulator.py, on that process's memory.
//
// A pointer from there is not mapped here. Its page is copied when it first faults, and the bytes that
// a call has changed are written back when it ends. So nothing here knows how any data is laid out.

#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "team.h"

#define PAGE 4096
#define MAX_PAGES 32768

// Written by emulator.py. `values` point to the result, then to each argument.
void dispatch(long entry, void **values);

static int host_memory, page_count;
static char *pages[MAX_PAGES], originals[MAX_PAGES][PAGE];

static void fail(const char *message, void *address) {
    fprintf(stderr, "%s: %p\n", message, address);
    _exit(1);
}

static void fetch_page(int signal, siginfo_t *fault, void *context) {
    char *page = (char *)((uintptr_t)fault->si_addr & -PAGE);
    if (page_count == MAX_PAGES) fail("a call reads too many pages", page);
    if (mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page ||
        pread(host_memory, page, PAGE, (off_t)page) != PAGE)
        fail("a kernel used an address that is not mapped", fault->si_addr);
    memcpy(originals[page_count], page, PAGE);
    pages[page_count++] = page;
}

// The host goes on using the other bytes of a page, so only what has changed is written.
static void return_page(char *page, const char *original) {
    for (int first = memcmp(page, original, PAGE) ? 0 : PAGE, end; first < PAGE; first = end + 1) {
        for (end = first; end < PAGE && page[end] != original[end];) end++;
        if (end > first && pwrite(host_memory, page + first, end - first, (off_t)page + first) < 0)
            fail("a page can't be written", page);
    }
    munmap(page, PAGE);
}

// One thread takes every member's tasks, since two could not fault safely.
static void start_one_thread(void (*function)(void *), void *argument, unsigned threads, unsigned flags) {
    function(argument);
}

int main(int count, char **arguments) {
    host_memory = atoi(arguments[1]);
    start_threads = start_one_thread;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch_page, .sa_flags = SA_SIGINFO}, NULL);
    struct {
        long entry;
        void **values;
    } call;
    while (write(STDOUT_FILENO, ".", 1) == 1 && read(STDIN_FILENO, &call, sizeof call) == sizeof call) {
        dispatch(call.entry, call.values);
        while (page_count) page_count--, return_page(pages[page_count], originals[page_count]);
    }
}
