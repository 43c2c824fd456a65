/* For LD_PRELOAD: kill -9 in place of the write to a file whose number is in KILLED_AT_WRITE. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

ssize_t pwrite64(int fd, const void* bytes, size_t count, off64_t offset) {
  static long writes = 0;
  if (++writes == strtol(getenv("KILLED_AT_WRITE"), NULL, 10)) raise(SIGKILL);
  return ((ssize_t(*)(int, const void*, size_t, off64_t))dlsym(RTLD_NEXT, "pwrite64"))(fd, bytes, count, offset);
}

ssize_t pwrite(int fd, const void* bytes, size_t count, off_t offset) { return pwrite64(fd, bytes, count, offset); }
