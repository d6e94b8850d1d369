cimport cython
from libc.stdint cimport int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout


@cython.final
cdef class FreeNodes:
    cdef Layout layout
    cdef const int64_t[:, ::1] room
    cdef const int64_t[::1] down
    cdef const int64_t[::1] least_share
    cdef int32_t[:, ::1] listed
    cdef int32_t[::1] count
    cdef int32_t[::1] hosts

    @cython.locals(fits=bint, some=int, scarce=int)
    cdef void relist(self) noexcept nogil
    @cython.locals(fits=bint, found=int, kind=int)
    cdef int find_hosts(self, int shape) noexcept nogil
