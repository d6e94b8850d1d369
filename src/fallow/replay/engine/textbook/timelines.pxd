cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout


@cython.final
cdef class Timelines:
    cdef Layout layout
    cdef int32_t[::1] steps
    cdef int64_t[:, ::1] time
    cdef int64_t[:, :, ::1] room

    cdef int64_t earliest(
        self, int node, int shape, int64_t length, int64_t after, int64_t before, int64_t held_from
    ) noexcept
    cdef int add(self, int node, int shape, int64_t begin, int64_t end, int sign) except -1
    cdef void forget_before(self, int node, int64_t now) noexcept
    cdef int64_t left(self, int node, int shape, int64_t moment) noexcept
    cdef inline int _step_at(self, int node, int64_t moment) noexcept
    cdef inline bint _fits(self, int node, int step, int shape) noexcept
    cdef int _cut(self, int node, int64_t moment) noexcept
    cdef void _join(self, int node, int step) noexcept
    cdef void _drop(self, int node, int step, int count) noexcept
