// Imposes a disk quota on the server that preloads it, since a test cannot set a real one.
//
// While the file $QUOTA_FILE holds a number, the files in $QUOTA_FOLDER may take that many bytes:
// a write to a table file beyond that fails with EDQUOT. With $QUOTA_VISIBLE set, quotactl reports
// the quota, as a local file system does and a network one does not.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/quota.h>
#include <sys/syscall.h>
#include <unistd.h>

static __thread long counted;

static int count(const char *path, const struct stat *status, int kind) {
    counted += status->st_blocks * 512;
    return 0;
}

static long used_bytes(void) {
    counted = 0;
    ftw(getenv("QUOTA_FOLDER"), count, 4);
    return counted;
}

// Returns 0 if there is no quota.
static long quota_bytes(void) {
    long bytes = 0;
    FILE *file = fopen(getenv("QUOTA_FILE"), "r");
    if (file) {
        fscanf(file, "%ld", &bytes);
        fclose(file);
    }
    return bytes;
}

static int is_table(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".sst");
}

ssize_t write(int descriptor, const void *bytes, size_t len) {
    long quota = is_table(descriptor) ? quota_bytes() : 0;
    if (quota && used_bytes() + (long)len > quota) {
        errno = EDQUOT;
        return -1;
    }
    ssize_t (*original)(int, const void *, size_t) = dlsym(RTLD_NEXT, "write");
    return original(descriptor, bytes, len);
}

long syscall(long number, ...) {
    long word[6];
    va_list words;
    va_start(words, number);
    for (int index = 0; index < 6; index++) word[index] = va_arg(words, long);
    va_end(words);
    if (number == SYS_quotactl_fd && getenv("QUOTA_VISIBLE")) {
        struct dqblk quota = {.dqb_bhardlimit = quota_bytes() / 1024, .dqb_curspace = used_bytes()};
        *(struct dqblk *)word[3] = quota;
        return 0;
    }
    static long (*original)(long, ...);
    if (!original) original = dlsym(RTLD_NEXT, "syscall");
    return original(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
