/* Tells which of a library's functions run. The first byte of each is replaced by a breakpoint.
 *
 * LIBRARY.bytes holds the true bytes, each at its address. A breakpoint is taken out when it is hit,
 * and noted in a file, which outlasts a crash. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int hits = -1;

static int put(unsigned char *at, unsigned char byte) {
  long size = sysconf(_SC_PAGESIZE);
  if (mprotect(at - (unsigned long)at % size, size, PROT_READ | PROT_WRITE | PROT_EXEC)) return 0;
  *at = byte;
  return 1;
}

static void on_breakpoint(int number, siginfo_t *info, void *context) {
  greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  unsigned char *at = (unsigned char *)*next - 1, byte;
  char library[PATH_MAX], table[PATH_MAX + 8];
  Dl_info found;
  int file = -1;
  if (dladdr(at, &found) && realpath(found.dli_fname, library)) {
    snprintf(table, sizeof table, "%s.bytes", library);
    file = open(table, O_RDONLY);
  }
  long address = file < 0 ? 0 : at - (unsigned char *)found.dli_fbase;
  if (file < 0 || pread(file, &byte, 1, address) != 1 || !byte || !put(at, byte)) abort();
  close(file);
  dprintf(hits, "%ld %s\n", address, library);
  *next -= 1;
}

void buildkit_trace_to(const char *path) {
  struct sigaction action = {.sa_sigaction = on_breakpoint, .sa_flags = SA_SIGINFO};
  close(hits);
  hits = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
  sigaction(SIGTRAP, &action, 0);
}

/* Does nothing to a library that is not loaded. */
void buildkit_put(const char *library, long address, int byte) {
  struct link_map *map;
  void *handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  if (handle && !dlinfo(handle, RTLD_DI_LINKMAP, &map)) put((unsigned char *)map->l_addr + address, byte);
}
