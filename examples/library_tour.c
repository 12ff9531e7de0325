/* A tour of the C library, which stops at the first thing that does not go as described.
 *
 *     prism build-library lib
 *     cc examples/library_tour.c -Ilib -Llib -lprism -Wl,-rpath,"$PWD/lib" -pthread -o tour
 *     ./tour HuggingFaceTB/SmolLM2-135M-Instruct
 */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "prism.h"

static const char *STORY = "Tell me a long story about a river.";

static void expect(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s (%s)\n", what, prism_last_error());
    exit(1);
}

static void show(const char *title, char *owned) {
    expect(owned != NULL, title);
    printf("%s: %s\n", title, owned);
    prism_string_free(owned);
}

static int cancel_weights(void *user, const char *file, uint64_t done, uint64_t total, size_t index, size_t count) {
    if (index == 0) return 0;
    printf("cancelling %s (%zu of %zu) at %" PRIu64 " of %" PRIu64 " bytes\n", file, index, count, done, total);
    return *(int *)user = 1;
}

static int print_text(void *user, const char *text, size_t len, int thinking) {
    (void)user;
    fwrite(text, 1, len, thinking ? stderr : stdout);
    fflush(stdout);
    return 0;
}

static void *cancel(void *engine) {
    prism_engine_cancel(engine);
    return NULL;
}

static int cancel_from_a_thread(void *engine, const char *text, size_t len, int thinking) {
    pthread_t thread;
    expect(pthread_create(&thread, NULL, cancel, engine) == 0 && pthread_join(thread, NULL) == 0, "a second thread");
    return print_text(NULL, text, len, thinking);
}

static int kill_actor(void *user, const char *text, size_t len, int thinking) {
    (void)text, (void)len, (void)thinking;
    pid_t *actor = user;
    if (*actor > 0) kill(*actor, SIGKILL);
    return *actor = 0;
}

static pid_t actor_of(prism_engine *engine) {
    const char *key = "\"actor_pid\":";
    char *info = prism_engine_info_json(engine);
    expect(info != NULL, "info");
    pid_t actor = atoi(strstr(info, key) + strlen(key));
    prism_string_free(info);
    return actor;
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s MODEL\n", argv[0]), 2;
    printf("Prism %s\n", prism_version());

    /* A download that is cancelled resumes with the next call. A cached model needs none. */
    int cancelled = 0;
    char *path = prism_download(argv[1], NULL, cancel_weights, &cancelled);
    expect((path == NULL) == cancelled, "a cancelled download");
    show("model", cancelled ? prism_download(argv[1], NULL, NULL, NULL) : path);

    prism_engine *engine = prism_engine_load(argv[1], "max_context=4096", NULL, NULL);
    expect(engine != NULL, "loading");
    show("info", prism_engine_info_json(engine));

    expect(prism_engine_set(engine, "system", "Be brief.") == 0, "a system prompt");
    expect(prism_engine_set(engine, "max_tokens", "24") == 0, "a limit");
    printf("reply: ");
    expect(prism_engine_send(engine, "Name a river.", print_text, NULL) != PRISM_ERROR, "a reply");
    show("\nstats", prism_engine_stats_json(engine));

    expect(prism_engine_set(engine, "max_tokens", "3000") == 0, "a limit");
    printf("cancelled: ");
    expect(prism_engine_send(engine, STORY, cancel_from_a_thread, engine) == PRISM_CANCELLED, "cancelling");

    expect(prism_engine_send(engine, NULL, NULL, NULL) == PRISM_ERROR, "refusing NULL");
    printf("\nrefused: %s\n", prism_last_error());
    expect(prism_engine_send(engine, "caf\xe9", NULL, NULL) == PRISM_ERROR, "refusing invalid UTF-8");
    printf("refused: %s\n", prism_last_error());

    /* The model runs in another process. If that dies, one call fails, and the conversation is as it was before. */
    pid_t actor = actor_of(engine);
    expect(prism_engine_send(engine, STORY, kill_actor, &actor) == PRISM_ERROR, "a fault");
    printf("survived: %s\n", prism_last_error());
    expect(prism_engine_set(engine, "max_tokens", "24") == 0, "a limit");
    printf("reply: ");
    expect(prism_engine_send(engine, "Name a lake.", print_text, NULL) != PRISM_ERROR, "a reply after a fault");
    printf("\n");

    prism_engine_free(engine);
    return 0;
}
