-- Stands in for slurmctld: runs a job_submit.lua on the jobs that a Lua file returns, and prints what became of each.
-- usage: lua submit.lua SCRIPT JOBS
slurm = {SUCCESS = 0, ERROR = -1, NO_VAL = 4294967294, NO_VAL16 = 65534, INFINITE = 4294967295, NICE_OFFSET = 2147483648}
function slurm.log_info(format, ...) io.stderr:write(string.format(format, ...), "\n") end
slurm.log_user = slurm.log_info

local partitions = {
  gpu = {flag_default = 1, default_time = 90, max_time = 2880},
  open = {flag_default = 0, default_time = slurm.NO_VAL, max_time = slurm.INFINITE},
}
local unset = {
  script = "#!/bin/sh", environment = {},
  min_nodes = slurm.NO_VAL, num_tasks = slurm.NO_VAL, min_cpus = 1, time_limit = slurm.NO_VAL, time_min = slurm.NO_VAL,
  nice = slurm.NO_VAL, cpus_per_task = slurm.NO_VAL16, ntasks_per_node = slurm.NO_VAL16, sockets_per_node = slurm.NO_VAL16,
}
local function shown(value, offset)
  return value == slurm.NO_VAL and "null" or string.format("%.0f", value - offset)
end
local function quoted(text)
  return text and '"' .. text .. '"' or "null"
end

dofile(arg[1])
for _, job in ipairs(dofile(arg[2])) do
  local result = slurm_job_submit(setmetatable(job, {__index = unset}), partitions, 1000)
  print(string.format('{"result": %d, "nice": %s, "time_min": %s, "time_limit": %s, "exc_nodes": %s, "gres": %s}', result,
    shown(job.nice, slurm.NICE_OFFSET), shown(job.time_min, 0), shown(job.time_limit, 0),
    quoted(job.exc_nodes), quoted((job.tres_per_job or "") .. (job.tres_per_node or ""))))
end
