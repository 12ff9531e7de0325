/* Prism's C library. `prism build-library DIR` builds it, and docs/engine.md is its reference.
 *
 * Strings are UTF-8 and end in NUL. A function that fails returns -1 or NULL, and prism_last_error says why.
 * Any thread may use an engine. Calls on one engine wait for each other, except prism_engine_cancel.
 */
#ifndef PRISM_H
#define PRISM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct prism_engine prism_engine;

/* What prism_engine_send and prism_engine_complete return. */
enum { PRISM_ERROR = -1, PRISM_STOP = 0, PRISM_LENGTH = 1, PRISM_CANCELLED = 2 };

/* `text` is `len` bytes of whole characters, with no NUL after them, and lasts only for the call. `thinking` is 1 for
 * reasoning. Return non-zero to stop the reply. It may call prism_engine_cancel, but nothing else on its engine. */
typedef int (*prism_token_callback)(void *user, const char *text, size_t len, int thinking);

/* `file` is number `index` of `count`, or has index 0 if it is metadata. `total` is 0 when unknown.
 * Return non-zero to cancel the download, which a later call resumes. */
typedef int (*prism_progress_callback)(
    void *user, const char *file, uint64_t done, uint64_t total, size_t index, size_t count);

/* Do not free these two. An error lasts until this thread's next failure, and is "" before its first. */
const char *prism_version(void);
const char *prism_last_error(void);

/* Frees any `char *` that this library returned. NULL is ignored. */
void prism_string_free(char *string);

/* A report on the CPU and the GPUs, for people. */
char *prism_devices(void);

/* The path of the model's GGUF file, found in the cache or else fetched. `cache_dir` and `progress` may be NULL. */
char *prism_download(const char *spec, const char *cache_dir, prism_progress_callback progress, void *user);

/* `options` is text such as "threads=4; max_context=4096". It and `progress` may be NULL. */
prism_engine *prism_engine_load(const char *model, const char *options, prism_progress_callback progress, void *user);

/* No other call on the engine may be running. NULL is ignored. */
void prism_engine_free(prism_engine *engine);

/* The keys are system, think, max_tokens, temperature, top_k, top_p and seed. Only the value of system may be NULL. */
int prism_engine_set(prism_engine *engine, const char *key, const char *value);

/* Adds a user's turn through the chat template, and returns when the reply has ended. `on_token` may be NULL. */
int prism_engine_send(prism_engine *engine, const char *text, prism_token_callback on_token, void *user);

/* Appends text to the conversation, with no template, and continues it. */
int prism_engine_complete(prism_engine *engine, const char *text, prism_token_callback on_token, void *user);

/* Starts a new conversation. The settings, the statistics and the random state stay. */
int prism_engine_reset(prism_engine *engine);

/* Ends the running reply, if there is one, and does not wait for it. Not for signal handlers. NULL is ignored. */
void prism_engine_cancel(prism_engine *engine);

/* JSON objects: the model's facts, and the statistics of the last turn that finished or was cancelled. */
char *prism_engine_info_json(prism_engine *engine);
char *prism_engine_stats_json(prism_engine *engine);

#ifdef __cplusplus
}
#endif

#endif
