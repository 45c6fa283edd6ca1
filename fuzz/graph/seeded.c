/* Takes libFuzzer's place: runs the trials of seeds FIRST to LAST, which are the same on every run. */
#include <stdio.h>
#include <stdlib.h>

#include "trial.h"

int main(int argument_count, char **arguments) {
    if (argument_count != 3) {
        fprintf(stderr, "usage: %s FIRST LAST\n", arguments[0]);
        return 2;
    }
    int first = atoi(arguments[1]), last = atoi(arguments[2]);
    for (int seed = first; seed <= last; seed++) {
        uint8_t data[2048];
        uint64_t state = seed * 0x9e3779b97f4a7c15u;
        for (int index = 0; index < COUNT(data); index++)
            data[index] = draw(&state) >> 24;
        LLVMFuzzerTestOneInput(data, sizeof data);
    }
    printf("%d random graphs passed\n", last - first + 1);
    return 0;
}
