// Preloaded into one of nvcc's front ends. Where that first opens the rest of a source, it stops, and from then on
// keeps a child ready for each connection. So the libraries at the top of the source are parsed only once.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POLL_MS = 50, QUIET_MS = 1000, PAGE = 4096, LARGE_PAGE = 2 << 20, COLLAPSE = 25 /* For madvise. */ };
static const unsigned long MOST_COPIED = 4UL << 30;

static int has_news(int line, int milliseconds) { return poll(&(struct pollfd){line, POLLIN}, 1, milliseconds) > 0; }

// Copies the pages that a child shares with the server, until it is told to go. The front end writes to half of
// them, and would spend a quarter of its time on the faults.
static void copy_pages(int go) {
  FILE* maps = fopen("/proc/self/maps", "r");
  char access[5];
  for (unsigned long at, end; maps && fscanf(maps, "%lx-%lx %4s%*[^\n]", &at, &end, access) == 3;) {
    if (strcmp(access, "rw-p") || end - at < LARGE_PAGE || end - at > MOST_COPIED) continue;
    for (; at < end; at += PAGE) {
      *(volatile char*)at = *(volatile char*)at;
      if ((at + PAGE) % LARGE_PAGE) continue;
      madvise((char*)at + PAGE - LARGE_PAGE, LARGE_PAGE, COLLAPSE);
      if (has_news(go, 0)) return (void)fclose(maps);
    }
  }
  if (maps) fclose(maps);
}

// Returns only in a child, once it is told to go.
static void wait_to_go(int go, int folder) {
  char word;
  if (atoi(getenv("BUILDKIT_COPIES")) && !has_news(go, QUIET_MS)) copy_pages(go);
  if (read(go, &word, 1) != 1) _exit(0);  // The server has ended.
  dup2(openat(folder, "messages", O_WRONLY | O_CREAT | O_TRUNC, 0600), STDERR_FILENO);
}

// Returns only in a child. The server ends with the folder, or with the command that owns it.
static void serve(const char* place, pid_t owner) {
  int folder = open(place, O_RDONLY | O_DIRECTORY), door = socket(AF_UNIX, SOCK_STREAM, 0), go[2];
  struct sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
  if (bind(door, (struct sockaddr*)&address, sizeof address) || listen(door, 1)) _exit(1);
  fflush(NULL);
  while (!socketpair(AF_UNIX, SOCK_STREAM, 0, go)) {
    pid_t child = fork();
    close(go[!child]);
    if (!child) return wait_to_go(go[0], folder);
    while (!has_news(door, POLL_MS)) {
      if (kill(owner, 0) || access(address.sun_path, F_OK)) _exit(0);
    }
    int caller = accept(door, NULL, NULL), status = -1;
    send(go[1], "+", 1, MSG_NOSIGNAL);
    while (child > 0 && !waitpid(child, &status, WNOHANG)) {
      if (has_news(caller, 2)) kill(child, SIGKILL);  // The caller has hung up.
    }
    if (!status) send(caller, "+", 1, MSG_NOSIGNAL);
    close(caller);
    close(go[1]);
  }
  _exit(1);
}

FILE* fopen(const char* path, const char* mode) {
  static int has_parked;
  if (!has_parked && !strcmp(path, getenv("BUILDKIT_REST"))) {
    has_parked = 1;
    serve(getenv("BUILDKIT_PARKED_IN"), atoi(getenv("BUILDKIT_OWNER")));
  }
  return ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
}
