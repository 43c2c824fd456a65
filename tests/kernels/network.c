/* For LD_PRELOAD: every file system is NFS, or the one whose number is in FILE_SYSTEM, and with NO_LOCKS set, one
 * without file locks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/vfs.h>

int statfs(const char* path, struct statfs* system) {
  const int status = ((int (*)(const char*, struct statfs*))dlsym(RTLD_NEXT, "statfs"))(path, system);
  const char* type = getenv("FILE_SYSTEM");
  system->f_type = type != NULL ? strtol(type, NULL, 0) : 0x6969;
  return status;
}

int fcntl64(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if ((command == F_GETLK || command == F_SETLK) && getenv("NO_LOCKS") != NULL) return errno = ENOLCK, -1;
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, "fcntl64"))(fd, command, argument);
}

int fcntl(int fd, int command, ...) __attribute__((alias("fcntl64")));
