"""The extension's thread-local variables fit in the room that the loader keeps for libraries."""

import subprocess

from finegrad import _native

# glibc keeps about 1,600 bytes, which every library of this kind in the process shares.
MOST_BYTES = 640


def test_the_thread_local_segment_is_small():
    headers = subprocess.check_output(["readelf", "-lW", _native.__file__], text=True)
    (segment,) = (line.split() for line in headers.splitlines() if line.split()[:1] == ["TLS"])
    assert int(segment[5], 16) <= MOST_BYTES
