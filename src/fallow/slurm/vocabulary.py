"""The words that are Slurm's or a GPU maker's. Anonymising replaces every other word."""

import re

_PLUGINS = """
    priority basic multifactor sched backfill builtin select cons_res cons_tres linear cray_aries preempt partition_prio
    qos site_factor topology default flat tree block ring torus3d 3d_torus hypercube job_submit all_partitions defaults
    logging lua partition pbs require_timelimit throttle burst_buffer datawarp node_features helpers knl_generic
"""
_VALUES = """
    null n a none yes no true false on off all any unlimited infinite unknown sec min now daily weekly monthly quarterly
    yearly associations limits nojobs nosteps safe wckeys cancel gang requeue suspend within cluster exclusive force
    node user topo mcs parent defcpupergpu defmempergpu
"""
_PRIORITY_FLAGS = """
    accrue_always calculate_running depth_oblivious fair_tree no_fair_tree incr_only max_tres max_tres_gres
    no_normal_all no_normal_assoc no_normal_part no_normal_qos no_normal_tres small_relative_to_time
"""
_SCHEDULER_PARAMETERS = """
    allow_zero_lic assoc_limit_continue assoc_limit_stop batch_sched_delay bb_array_stage_cnt bf_allow_magnetic_slot
    bf_busy_nodes bf_continue bf_hetjob_immediate bf_hetjob_prio avg max bf_ignore_newly_avail_nodes bf_interval
    bf_job_part_count_reserve bf_licenses bf_max_job_array_resv bf_max_job_assoc bf_max_job_part bf_max_job_start
    bf_max_job_test bf_max_job_user bf_max_job_user_part bf_max_time bf_min_age_reserve bf_min_prio_reserve
    bf_node_space_size bf_one_resv_per_job bf_resolution bf_running_job_reserve bf_topopt_enable bf_topopt_iterations
    bf_window bf_window_linear bf_yield_interval bf_yield_rpc_cnt bf_yield_sleep build_queue_timeout
    correspond_after_task_cnt default_gbytes default_queue_depth defer defer_batch delay_boot disable_hetjob_steps
    disable_job_shrink disable_user_top enable_hetjob_steps enable_job_state_cache enable_user_top extra_constraints
    ignore_constraint_validation ignore_numa ignore_prefer_validation kill_invalid_depend max_array_tasks
    max_depend_depth max_job_bf max_rpc_cnt max_sched_time max_script_size max_submit_line_size max_switch_wait
    no_backup_scheduling no_env_cache nohold_on_prolog_fail pack_serial_at_end partition_job_depth permit_job_expansion
    preempt_reorder_count preempt_strict_order preempt_youngest_first reduce_completing_frag requeue_delay
    requeue_on_resume_failure requeue_setup_env_fail salloc_wait_nodes sbatch_wait_nodes sched_interval
    sched_max_job_start sched_min_interval spec_cores_first step_retry_count step_retry_time time_min_as_soft_limit
    whole_hetjob whole_pack
"""
_PREEMPT_PARAMETERS = """
    min_exempt_priority reclaim_licenses reorder_count send_user_signal strict_order suspend_exempt_cores
    suspend_grace_time youngest_first
"""
_SELECT_PARAMETERS = """
    cr_cpu cr_cpu_memory cr_core cr_core_memory cr_socket cr_socket_memory cr_memory cr_board cr_one_task_per_core
    cr_core_default_dist_block cr_lln cr_pack_nodes cr_no_dist_topo_block ll_shared_gres multiple_sharing_gres_pj
    enforce_binding_gres one_task_per_sharing_gres other_cons_res other_cons_tres
"""
_QOS_FLAGS = """
    denyonlimit enforceusagethreshold nodecay noreserve overpartqos partitionmaxnodes partitionminnodes
    partitiontimelimit partitionqos relative requiresreservation usagefactorsafe deleted
"""
_STATES = """
    up down drain drained draining drng inactive active idle alloc allocated mix mixed future futr fail failing failg
    maint maintenance reserved resv planned plnd cloud completing comp not_responding no_respond power power_down
    power_up powered_down powering_down powering_up reboot reboot_issued reboot_requested invalid invalid_reg inval
    dynamic_future dynamic_norm blocked external error
"""
_RESERVATION_FLAGS = """
    all_nodes any_nodes flex hourly weekday weekend ignore_jobs license_only magnetic no_hold_jobs_after_end overlap
    part_nodes purge_comp replace replace_down spec_nodes static time_float user_delete first_cores force_start
"""
_JOB_FLAGS = "schednotset schedsubmit schedmain schedbackfill startrecieved startreceived"
# All the words, in lower case.
WORDS = frozenset(
    f"""{_PLUGINS} {_VALUES} {_PRIORITY_FLAGS} {_SCHEDULER_PARAMETERS} {_PREEMPT_PARAMETERS} {_SELECT_PARAMETERS}
    {_QOS_FLAGS} {_STATES} {_RESERVATION_FLAGS} {_JOB_FLAGS}""".split()
)

TRES = frozenset("cpu mem energy node billing vmem pages fs/disk fs/lustre ic/ofed bb/datawarp bb/lua".split())
GRES = frozenset("gpu shard mps gpumem gpuutil nic".split())
# A count, a size, a duration or a time: `-1`, `.25G`, `4Gc`, `7-00:00:00`, `00:00.004`, `2026-01-31T08:00:00`.
NUMBER = (
    r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?:[kmgtpKMGTP][bB]?)?[cn?]?"
    r"|(?:[0-9]+-|[0-9]{4}-[0-9]{2}-[0-9]{2}T)?[0-9]+(?::[0-9]+){0,2}(?:\.[0-9]+)?"
)

_MODELS = (
    "[vahpb]100|[ah]800|g?[hb][23]00|a6000|a5[05]00|a4[05]00|a2000|a[134]0g?|a16|a2|l40s?|l[24]0?|h20|t4|k[248]0[mx]?"
    "|p40?|m[46]0|mi[0-9]{2,3}[ax]?|(?:[rg]tx_?)?(?:10|20|30|40|50)[6-9]0(?:ti)?|rtxa?[0-9]{4}|gaudi[23]?|pvc"
)
_MIG = r"(?:[0-9]c\.)?[0-9]+g\.[0-9]+gb"
_DETAILS = (
    "nvidia|tesla|amd|intel|geforce|quadro|instinct|titan|rtx|gtx|ada|ti|pro|blackwell|mig|nvl|nvlink|pcie|sxm[0-9]?"
    "|hbm[0-9]e?|[0-9]{2,3}gb?|16|32|40|48|80|94|96|141|[4568]000"
)
_HARDWARE = rf"{_MIG}|(?:tesla|nvidia)?(?:{_MODELS})[sdxl]?|{_DETAILS}"
PLAIN_GPU_TYPE = re.compile(rf"(?:{_HARDWARE})(?:[_.+-](?:{_HARDWARE}))*")
# The parts of a GPU type that pricing and sharing need: the model, a memory size of 80 GB, and the MIG profile.
GPU_FACTS = re.compile(rf"(?<![0-9a-z]){_MIG}|(?<![a-z])(?:tesla|nvidia)?(?:{_MODELS})(?![0-9])|(?<![0-9])80")
