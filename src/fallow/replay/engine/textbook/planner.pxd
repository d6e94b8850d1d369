cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.textbook.machine cimport Machine
from fallow.replay.engine.textbook.state cimport EngineState
from fallow.replay.engine.textbook.timelines cimport Timelines


@cython.final
cdef class SlotPlanner:
    cdef EngineState state
    cdef Machine machine
    cdef Layout layout
    cdef Timelines timelines
    cdef int64_t[::1] slot
    cdef int64_t clock
    cdef int64_t[::1] searched_at
    cdef int64_t[::1] freed_at
    cdef int32_t[::1] by_freeing
    cdef int64_t[::1] held_from
    cdef int32_t[::1] nodes
    cdef int64_t[::1] offers
    cdef Heap best

    cdef int book(self, int job) except -1
    cdef int bring_forward(self, int job, int64_t after) except -1
    cdef int add(self, int job, int64_t begin, int64_t end, int sign) except -1
    cdef int _list_nodes(self, int job, int64_t freed_after) noexcept
    cdef int64_t _search(self, int job, int count, int width, int64_t after, int64_t before) noexcept
    cdef int _assign(self, int job, int count, int64_t start) except -1
    cdef void _mark_held(self, int job, int64_t moment) noexcept
    cdef void _mark_freed(self, int node) noexcept
