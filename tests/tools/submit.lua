-- Stands in for slurmctld: runs a job_submit.lua on the jobs and partitions that a Lua file returns, and prints the
-- fields that it set in each job. usage: lua submit.lua SCRIPT JOBS
slurm = {SUCCESS = 0, ERROR = -1, NO_VAL = 4294967294, NO_VAL16 = 65534, INFINITE = 4294967295, NICE_OFFSET = 2147483648}
function slurm.log_info(format, ...) io.stderr:write(string.format(format, ...), "\n") end
slurm.log_user = slurm.log_info
slurm.SPREAD_JOB = 256

local unset = {script = "#!/bin/sh", environment = {}, min_cpus = 1, bitflags = 0}
for name in ("min_nodes max_nodes num_tasks time_limit time_min nice het_job_offset pn_min_tmp_disk"):gmatch("%S+") do
  unset[name] = slurm.NO_VAL
end
for name in ("cpus_per_task ntasks_per_node sockets_per_node pn_min_cpus threads_per_core"):gmatch("%S+") do
  unset[name] = slurm.NO_VAL16
end

dofile(arg[1])
local jobs, partitions = dofile(arg[2])
for _, sent in ipairs(jobs) do
  local set = {}
  local job = setmetatable({}, {__index = setmetatable(sent, {__index = unset}), __newindex = set})
  local shown = string.format('"result": %d', slurm_job_submit(job, partitions, 1000))
  for name, value in pairs(set) do
    value = name == "nice" and value - slurm.NICE_OFFSET or value
    shown = shown .. string.format(type(value) == "string" and ', "%s": "%s"' or ', "%s": %.0f', name, value)
  end
  print("{" .. shown .. "}")
end
