"""A pytest plugin that lets the tests of Ctrl-C pass in a background job.

A shell starts such a job with SIGINT ignored, and every process that a test starts inherits that.
"""

import signal


def pytest_configure():
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
