/* burst N: makes up to N processes, and prints how many the kernel allowed.
   Each exits at once and is never reaped, so it counts against a limit and costs next to nothing. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int wanted = count > 1 ? atoi(arguments[1]) : 0, made = 0;
    for (; made < wanted; made++) {
        pid_t child = vfork();
        if (child == 0) _exit(0);
        if (child < 0) break;
    }
    printf("%d\n", made);
}
