"""The macOS branches of transport/system.c, which also compile and run on Linux."""

import subprocess
import sys

from tests.support.cables import ROOT, compile_c

# Apple's own header comes first where there is one.
QOS_HEADER = """
#include <pthread.h>
typedef enum { QOS_CLASS_USER_INITIATED = 0x19 } qos_class_t;
int pthread_attr_set_qos_class_np(pthread_attr_t *, qos_class_t, int);
"""
PROGRAM = """
#define clock_gettime read_clock
#include "transport/system.c"
#include <stdio.h>

static int readings, others;

int read_clock(clockid_t clock, struct timespec *now) {
    *now = (struct timespec){.tv_sec = ++readings};
    others += clock != CLOCK_UPTIME_RAW;
    return 0;
}

int sched_yield(void) { return puts("yield"); }

int pthread_attr_set_qos_class_np(pthread_attr_t *attributes, qos_class_t class, int priority) {
    return printf("qos %#x %d\\n", class, priority) < 0 || !attributes;
}

static void *spin(void *unused) {
    nv_relax();
    return unused;
}

int main(void) {
    pthread_t thread;
    return nv_start_thread(&thread, spin, NULL) || pthread_join(thread, NULL) ||
           !readings || others;
}
"""


def test_on_macos_a_thread_has_a_qos_class_never_yields_and_reads_pythons_clock(tmp_path):
    (tmp_path / "pthread").mkdir()
    (tmp_path / "pthread/qos.h").write_text(QOS_HEADER)
    (source := tmp_path / "spin.c").write_text(PROGRAM)
    flags = ["-D__APPLE__=1", "-pthread", "-I", ROOT / "src/native", "-idirafter", tmp_path]
    flags += [] if sys.platform == "darwin" else ["-DCLOCK_UPTIME_RAW=8"]
    program = compile_c(tmp_path / "spin", *flags, source)
    assert subprocess.check_output([program], text=True) == "qos 0x19 0\n"
