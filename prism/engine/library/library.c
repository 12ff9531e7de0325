/* The exported functions. Each starts Python if need be, and then calls its namesake in exports.py.
 * cffi puts this after its own support code. The build defines PRISM_VERSION and PRISM_PYTHON.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#pragma GCC visibility push(default)
#include "prism.h"
#pragma GCC visibility pop

static int running;               /* whether Python started */
static _Thread_local int refused; /* whether a call on this thread failed because it did not */

/* As the environment's own `python` would start, but with the host's locale, signals and stdio left alone. */
static int start_interpreter(void) {
    /* Extension modules expect Python's symbols to be global, which they are not if the host used RTLD_LOCAL. */
    Dl_info python;
    if (dladdr((void *)Py_IsInitialized, &python)) dlopen(python.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);

    PyPreConfig before;
    PyPreConfig_InitIsolatedConfig(&before);
    before.utf8_mode = 1;
    if (PyStatus_Exception(Py_PreInitialize(&before))) return 0;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.isolated = 0;
    config.user_site_directory = 1;
    int failed = PyStatus_Exception(PyConfig_SetBytesString(&config, &config.executable, PRISM_PYTHON)) ||
                 PyStatus_Exception(Py_InitializeFromConfig(&config));
    PyConfig_Clear(&config);
    if (!failed) PyEval_SaveThread();
    return !failed;
}

/* For a host that runs Python itself. On 3.11, cffi's start-up lock is a type's version tag, which must be clear. */
static int join_interpreter(void) {
#if PY_VERSION_HEX < 0x030C0000
    PyGILState_STATE state = PyGILState_Ensure();
    PyType_Modified(&PyCapsule_Type);
    PyGILState_Release(state);
#endif
    return 1;
}

static void start(void) {
    /* Importing Python's `signal` module takes SIGINT if nothing else has, whatever the configuration says. */
    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    running = (Py_IsInitialized() ? join_interpreter() : start_interpreter()) && cffi_start_python() == 0;
    sigaction(SIGINT, &interrupt, NULL);
}

static int ready(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    refused = !running;
    return running;
}

#define FORWARD(type, name, failure, parameters, arguments) \
    static type py_##name parameters;                       \
    type prism_##name parameters { return ready() ? py_##name arguments : failure; }

FORWARD(char *, devices, NULL, (void), ())
FORWARD(char *, download, NULL, (const char *a, const char *b, prism_progress_callback c, void *d), (a, b, c, d))
FORWARD(prism_engine *, engine_load, NULL, (const char *a, const char *b, prism_progress_callback c, void *d),
        (a, b, c, d))
FORWARD(void, engine_free, (void)0, (prism_engine *a), (a))
FORWARD(int, engine_set, -1, (prism_engine *a, const char *b, const char *c), (a, b, c))
FORWARD(int, engine_send, -1, (prism_engine *a, const char *b, prism_token_callback c, void *d), (a, b, c, d))
FORWARD(int, engine_complete, -1, (prism_engine *a, const char *b, prism_token_callback c, void *d), (a, b, c, d))
FORWARD(int, engine_reset, -1, (prism_engine *a), (a))
FORWARD(void, engine_cancel, (void)0, (prism_engine *a), (a))
FORWARD(char *, engine_info_json, NULL, (prism_engine *a), (a))
FORWARD(char *, engine_stats_json, NULL, (prism_engine *a), (a))

static const char *py_last_error(void);

const char *prism_last_error(void) {
    if (refused) return "Prism cannot be started from " PRISM_PYTHON "; if that has moved, build the library again";
    return ready() ? py_last_error() : (refused = 0, "");
}

const char *prism_version(void) { return PRISM_VERSION; }

void prism_string_free(char *string) { free(string); }
