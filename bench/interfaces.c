/* The C library's side of bench/interfaces.py. For each line of input, 0 resets and a number asks for so many tokens. */
#include <stdio.h>
#include <stdlib.h>

#include "prism.h"

static int ignore(void *user, const char *text, size_t len, int thinking) { return 0; }

int main(int argc, char **argv) {
    prism_engine *engine = prism_engine_load(argv[1], argv[2], NULL, NULL);
    for (int index = 4; index < argc; index += 2) prism_engine_set(engine, argv[index], argv[index + 1]);
    for (char tokens[16]; scanf("%15s", tokens) == 1; fflush(stdout)) {
        prism_engine_set(engine, "max_tokens", tokens);
        if ((atoi(tokens) ? prism_engine_send(engine, argv[3], ignore, NULL) : prism_engine_reset(engine)) < 0) return 1;
        char *stats = prism_engine_stats_json(engine);
        puts(stats);
        prism_string_free(stats);
    }
    prism_engine_free(engine);
}
