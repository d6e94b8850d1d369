cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

cdef enum:
    PAGE = 64


@cython.final
cdef class JobList:
    cdef int count
    cdef int head
    cdef int pages
    cdef int at_position
    cdef int at_slot
    cdef int64_t reached
    cdef int64_t smallest
    cdef int64_t shortest
    cdef const int64_t[::1] key
    cdef const int64_t[::1] size
    cdef const int64_t[::1] estimate
    cdef int32_t[::1] order
    cdef int32_t[::1] jobs
    cdef int32_t[::1] filled
    cdef int64_t[::1] total_size
    cdef int64_t[::1] least_size
    cdef int64_t[::1] least_estimate

    @cython.locals(base=Py_ssize_t, at=Py_ssize_t)
    cdef int insert(self, int job) except -1
    cdef void remove(self, int job) noexcept
    cdef void rewind(self) noexcept
    cdef int next(self) noexcept
    cdef int next_within(self, int64_t free, int64_t extra, int64_t window) noexcept
    cdef void remove_current(self) noexcept
    @cython.locals(total=int64_t)
    cdef int64_t key_reaching(self, int64_t wanted) noexcept
    cdef inline bint _precedes(self, int job, int other) noexcept
    cdef inline int _position_of(self, int job) noexcept
    @cython.locals(at=Py_ssize_t)
    cdef inline void _delete(self, int position, int job) noexcept
    cdef int _split(self, int position) except -1
    cdef inline void _tighten(self) noexcept
    cdef void _summarise(self, int page) noexcept
