/* A host that loads the library as a plug-in, and checks that it is left as it was. Usage: host LIBRARY MODEL */
#include <assert.h>
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "prism.h"

#define CALL(name) ((__typeof__(prism_##name) *)dlsym(library, "prism_" #name))

static void *library;
static pthread_t caller;
static int pieces;

static void handler(int number) { (void)number; }

static int on_token(void *user, const char *text, size_t len, int thinking) {
    assert(pthread_equal(caller, pthread_self()) && user == &pieces && text && len && !thinking);
    return ++pieces == 3;
}

static void *first_failure(void *unused) {
    assert(strcmp(CALL(last_error)(), "") == 0);
    assert(CALL(engine_reset)(NULL) == -1);
    const char *error = CALL(last_error)();
    CALL(engine_cancel)(NULL);
    assert(*error && strcmp(error, CALL(last_error)()) == 0);
    puts(error);
    return unused;
}

int main(int argc, char **argv) {
    struct sigaction before[32], after;
    signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL), signal(SIGTERM, handler), signal(SIGCHLD, SIG_IGN);
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);
    assert(argc == 3 && (library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL)));

    pthread_t threads[4];
    for (int index = 0; index < 4; index++) pthread_create(&threads[index], NULL, first_failure, NULL);
    for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
    assert(strcmp(CALL(last_error)(), "") == 0);

    prism_engine *engine = CALL(engine_load)(argv[2], NULL, NULL, NULL);
    if (!engine) return 1;
    caller = pthread_self();
    assert(CALL(engine_send)(engine, "Hi", on_token, &pieces) == PRISM_CANCELLED && pieces == 3);

    for (int number = 1; number < 32; number++)
        assert(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);
    assert(strcmp(setlocale(LC_ALL, NULL), "C") == 0);

    /* A signal that the host blocks stays pending for it, and does not reach a thread of the library. */
    sigset_t waited;
    int number;
    sigemptyset(&waited), sigaddset(&waited, SIGUSR1), pthread_sigmask(SIG_BLOCK, &waited, NULL);
    kill(getpid(), SIGUSR1);
    assert(sigwait(&waited, &number) == 0);

    puts(CALL(engine_info_json)(engine));
    return dlclose(library); /* with the engine still loaded */
}
