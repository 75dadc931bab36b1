// Preloaded into one of nvcc's front ends. Where that first opens the rest of a source, it stops, and from then on
// forks a child for each connection. So the libraries at the top of the source are parsed only once.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POLL_MS = 50 };

// Returns only in a child. The server ends with the folder, or with the command that owns it.
static void serve(const char* place, pid_t owner) {
  int folder = open(place, O_RDONLY | O_DIRECTORY);
  struct sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
  struct pollfd door = {socket(AF_UNIX, SOCK_STREAM, 0), POLLIN};
  if (bind(door.fd, (struct sockaddr*)&address, sizeof address) || listen(door.fd, 1)) _exit(1);
  fflush(NULL);
  while (!kill(owner, 0) && !access(address.sun_path, F_OK)) {
    if (poll(&door, 1, POLL_MS) < 1) continue;
    int caller = accept(door.fd, NULL, NULL), status = -1;
    pid_t child = fork();
    if (!child) {
      dup2(openat(folder, "messages", O_WRONLY | O_CREAT | O_TRUNC, 0600), STDERR_FILENO);
      return;
    }
    for (struct pollfd line = {caller, POLLIN}; child > 0 && !waitpid(child, &status, WNOHANG);) {
      if (poll(&line, 1, 2) > 0) kill(child, SIGKILL);  // The caller has hung up.
    }
    if (!status) send(caller, "+", 1, MSG_NOSIGNAL);
    close(caller);
  }
  _exit(0);
}

FILE* fopen(const char* path, const char* mode) {
  static int has_parked;
  if (!has_parked && !strcmp(path, getenv("BUILDKIT_REST"))) {
    has_parked = 1;
    serve(getenv("BUILDKIT_PARKED_IN"), atoi(getenv("BUILDKIT_OWNER")));
  }
  return ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
}
