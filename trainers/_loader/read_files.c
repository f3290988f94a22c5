#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

/* Reads `sizes[n]` bytes of each file into `target`, back to back. `whole[n]` tells whether they all came. */
void read_files(int count, const char **paths, const int64_t *sizes, char *target, char *whole) {
    for (int n = 0; n < count; target += sizes[n++]) {
        int file = open(paths[n], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        whole[n] = file >= 0 && read(file, target, sizes[n]) == sizes[n];
        if (file >= 0)
            close(file);
    }
}
