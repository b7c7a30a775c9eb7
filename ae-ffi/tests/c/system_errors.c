/* Failing system calls and allocations. The seccomp cases need Linux. */

#include "check.h"

#ifdef __linux__
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* Makes `syscall_number` fail with EPERM in this process, as a container's seccomp profile does. */
static void deny_syscall(unsigned syscall_number) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, syscall_number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}) != 0) {
        skip_case("seccomp is unavailable");
    }
}

CASE(denied_io_uring_setup_fails_only_the_uring_backend) {
    deny_syscall(SYS_io_uring_setup);
    aeEventLoop *el = aeCreateEventLoop(64);
    CHECK(is_backend("uring") ? el == NULL && errno == EPERM : el != NULL);
    aeDeleteEventLoop(el);
}

CASE(poll_error_returns_from_process_events_and_main) {
    watch_fd(create_idle_pair().local, AE_READABLE, log_file_event, "");
#ifdef SYS_epoll_wait
    deny_syscall(SYS_epoll_wait);
#endif
    deny_syscall(SYS_epoll_pwait);
    deny_syscall(SYS_pselect6);
    deny_syscall(SYS_io_uring_enter);
    CHECK_FAILS(run_iteration(), EPERM);
    aeMain(loop);
}
#endif

CASE(timer_creation_fails_with_enomem_at_the_memory_limit) {
    struct rlimit original_limit, reduced_limit;
    long long last_id = -1, id;
    CHECK(getrlimit(RLIMIT_DATA, &original_limit) == 0);
    for (int mebibytes = 4; mebibytes <= 32; mebibytes += 4) {
        reduced_limit = (struct rlimit){(rlim_t)mebibytes << 20, original_limit.rlim_max};
        int result = setrlimit(RLIMIT_DATA, &reduced_limit);
        /* POSIX allows EINVAL for a limit below the current usage. */
        if (result != 0 && errno == EINVAL) skip_case("RLIMIT_DATA is below the current usage");
        CHECK(result == 0);
        while ((id = aeCreateTimeEvent(loop, HOUR_MS, log_time_event, "", NULL)) != AE_ERR) {
            CHECK(id == ++last_id);
            if (id > 4000000) skip_case("RLIMIT_DATA has no effect");
        }
        CHECK(errno == ENOMEM);
    }
    CHECK(setrlimit(RLIMIT_DATA, &original_limit) == 0 &&
          aeDeleteTimeEvent(loop, last_id) == AE_OK);
    check_loop_sleeps();
}
