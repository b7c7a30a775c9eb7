/* Tests hiredis's adapter for ae with pipelined counters, and a value too large for one write.
 * Usage: hiredis-client PORT */

#include <hiredis/adapters/ae.h>
#include <hiredis/async.h>
#include <string.h>

#include "common.h"

enum {
    CONNECTION_COUNT = 20,
    INCREMENT_COUNT = 5000,
    LARGE_VALUE_SIZE = 4 << 20,
    TIMEOUT_MS = 60000
};

static aeEventLoop *loop;
static char large_value[LARGE_VALUE_SIZE];
static long long counters[CONNECTION_COUNT];
static int closed_count;

static void on_incr_reply(redisAsyncContext *redis, void *raw_reply, void *counter) {
    redisReply *reply = raw_reply;
    check_condition(reply && reply->integer == ++*(long long *)counter,
                    "INCR returned an incorrect value");
}

static void on_echo_reply(redisAsyncContext *redis, void *raw_reply, void *counter) {
    redisReply *reply = raw_reply;
    check_condition(reply && reply->len == LARGE_VALUE_SIZE &&
                        !memcmp(reply->str, large_value, LARGE_VALUE_SIZE),
                    "ECHO returned an incorrect value");
    check_condition(*(long long *)counter == INCREMENT_COUNT, "INCR replies are missing");
    redisAsyncDisconnect(redis);
}

static void on_disconnect(const redisAsyncContext *redis, int status) {
    check_condition(status == REDIS_OK, "a connection closed with an error");
    if (++closed_count == CONNECTION_COUNT) aeStop(loop);
}

static int on_timeout(aeEventLoop *el, long long id, void *data) {
    check_condition(0, "timed out");
    return AE_NOMORE;
}

int main(int argc, char **argv) {
    check_condition(argc == 2, "usage: hiredis-client PORT");
    for (int i = 0; i < LARGE_VALUE_SIZE; i++) large_value[i] = (char)(i % 251);
    loop = aeCreateEventLoop(1024);
    aeCreateTimeEvent(loop, TIMEOUT_MS, on_timeout, NULL, NULL);
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        redisAsyncContext *redis = redisAsyncConnect("127.0.0.1", atoi(argv[1]));
        check_condition(redis && !redis->err && redisAeAttach(loop, redis) == REDIS_OK,
                        "cannot connect to Redis");
        redisAsyncSetDisconnectCallback(redis, on_disconnect);
        redisAsyncCommand(redis, NULL, NULL, "DEL counter:%d", i);
        for (int n = 0; n < INCREMENT_COUNT; n++) {
            redisAsyncCommand(redis, on_incr_reply, &counters[i], "INCR counter:%d", i);
        }
        redisAsyncCommand(redis, on_echo_reply, &counters[i], "ECHO %b", large_value,
                          sizeof large_value);
    }
    aeMain(loop);
    aeDeleteEventLoop(loop);
    check_condition(closed_count == CONNECTION_COUNT, "aeMain returned with open connections");
    printf("%d replies checked on %s\n", CONNECTION_COUNT * (INCREMENT_COUNT + 1), aeGetApiName());
    return 0;
}
