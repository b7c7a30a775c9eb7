/* A minimal HTTP server for wrk. It listens on loopback, prints its port, and runs until SIGTERM.
 */

#include <ae.h>
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SET_SIZE = 4096 };

static const char END_OF_REQUEST[] = "\r\n\r\n";
static const char REPLY[] = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

static aeEventLoop *loop;
/* Indexed by fd: the length of the prefix of END_OF_REQUEST that the input ends with. */
static size_t matched_len[SET_SIZE];

static void on_request(aeEventLoop *el, int fd, void *data, int mask) {
    char bytes[1024];
    ssize_t byte_count = read(fd, bytes, sizeof bytes);
    int is_open = byte_count > 0 || (byte_count < 0 && errno == EAGAIN);
    for (ssize_t i = 0; i < byte_count && is_open; i++) {
        matched_len[fd] = bytes[i] == END_OF_REQUEST[matched_len[fd]] ? matched_len[fd] + 1 : 0;
        if (matched_len[fd] == strlen(END_OF_REQUEST)) {
            matched_len[fd] = 0;
            /* wrk waits for each reply, so the send buffer always has capacity for one. */
            is_open = write(fd, REPLY, strlen(REPLY)) == (ssize_t)strlen(REPLY);
        }
    }
    if (!is_open) {
        aeDeleteFileEvent(el, fd, AE_READABLE);
        close(fd);
    }
}

static void on_connection(aeEventLoop *el, int listener, void *data, int mask) {
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
        fcntl(fd, F_SETFL, O_NONBLOCK);
        if (aeCreateFileEvent(el, fd, AE_READABLE, on_request, NULL) == AE_OK) {
            matched_len[fd] = 0;
        } else {
            close(fd);
        }
    }
}

static void on_signal(int signal_number) { aeStop(loop); }

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    loop = aeCreateEventLoop(SET_SIZE);
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, SET_SIZE) ||
        getsockname(listener, (struct sockaddr *)&address, &length) ||
        fcntl(listener, F_SETFL, O_NONBLOCK) ||
        aeCreateFileEvent(loop, listener, AE_READABLE, on_connection, NULL)) {
        perror("cannot listen");
        return 1;
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTERM, on_signal);
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    aeMain(loop);
    aeDeleteEventLoop(loop);
    return 0;
}
