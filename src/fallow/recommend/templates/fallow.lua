-- Fallow's submit module. It only logs what it would do until `mode` is "apply". Shards have their own switch, `share`.
-- slurmctld reads this file when it loads job_submit.lua: after an edit here, touch that file.
local settings = {
  mode = "log",
  folder = "/etc/slurm",      -- holds fallow-table.tsv
--SETTINGS
}

local UNLIMITED_MINUTES = 365 * 24 * 60
local CHECK_EVERY_S, STALE_AFTER_S = 60, 7 * 24 * 3600
local TIED_TO_NODES = {"req_nodes", "exc_nodes", "features", "reservation"}
local TIED_TO_A_WHOLE_GPU = {"tres_per_job", "tres_per_socket", "cpus_per_tres", "mem_per_tres", "tres_bind", "tres_freq"}
local LAYOUT = {"ntasks_per_node", "ntasks_per_socket", "ntasks_per_core", "ntasks_per_tres", "threads_per_core", "tres_per_socket"}
local known, checked_at

local function say(text)
  slurm.log_info("%s", "fallow: " .. text)
end

local function given(value, unset)
  if value ~= nil and value ~= unset then return value end
end

-- The table is read as text and never run. Its first line ends in a checksum, and its last line counts the rows.
local function read_table(file, header)
  local as_of, checksum = header:match("^fallow%-table\t1\t(%d+)\t[01]\t(%d+)$")
  if not as_of then return nil end
  local rows, count, sum = {}, 0, 0
  for line in file:lines() do
    if line == "end\t" .. count and sum == tonumber(checksum) then
      return {header = header, as_of = tonumber(as_of), rows = rows}
    end
    local key, value, pull = line:match("^(%d\t.*)\t(%-?%d+%.%d+)\t([01]%.%d+)$")
    if not key then return nil end
    value, pull = tonumber(value), tonumber(pull)
    rows[key], count = {value, pull}, count + 1
    sum = (sum * 31 + math.floor(value * 10000 + 0.5) + 7 * math.floor(pull * 10000 + 0.5) + #key) % 2147483647
  end
end

local function refresh()
  local now = os.time()
  if checked_at and math.abs(now - checked_at) < CHECK_EVERY_S then return end
  checked_at = now
  local file = io.open(settings.folder .. "/fallow-table.tsv", "rb")
  local header = file and file:read("*l")
  if not (known and known.header == header) then known = header and read_table(file, header) end
  if file then file:close() end
  if known and settings.predictor ~= "limit" and now - known.as_of > STALE_AFTER_S then known = nil end
  if not known then say("fallow-table.tsv is missing, damaged or over a week old, so jobs are left as they are") end
end

local function gpus_in(tres)
  local total = 0
  for item in (tres or ""):gmatch("[^,]+") do
    item = item:gsub("^gres[:/]", "")
    if item == "gpu" or item:match("^gpu[:=]") then total = total + (tonumber(item:match("[:=](%d+)$")) or 1) end
  end
  return total
end

local function request(job)
  local nodes, tasks = given(job.min_nodes, slurm.NO_VAL) or 1, given(job.num_tasks, slurm.NO_VAL)
  tasks = tasks or nodes * (given(job.ntasks_per_node, slurm.NO_VAL16) or 1)
  local sockets = nodes * (given(job.sockets_per_node, slurm.NO_VAL16) or 1)
  local gpus = math.max(
    gpus_in(job.tres_per_job), gpus_in(job.tres_per_node) * nodes,
    gpus_in(job.tres_per_task) * tasks, gpus_in(job.tres_per_socket) * sockets)
  local cpus = math.max(given(job.min_cpus, slurm.NO_VAL) or 1, tasks * (given(job.cpus_per_task, slurm.NO_VAL16) or 1))
  local per_gpu = tonumber((job.cpus_per_tres or ""):match("gpu[:=](%d+)"))
  return nodes, math.max(cpus, gpus * (per_gpu or 0)), gpus
end

local function lists(names, name)
  return ("," .. names .. ","):find("," .. name .. ",", 1, true) ~= nil
end

local function has_any(job, fields)
  for _, field in ipairs(fields) do
    if job[field] then return true end
  end
end

-- Slurm's own records of the partitions that the job asks for, by name.
local function partitions_of(job, partitions)
  local asked = {}
  for name, partition in pairs(partitions or {}) do
    if job.partition and lists(job.partition, name) or (not job.partition and partition.flag_default == 1) then
      asked[name] = partition
    end
  end
  return asked
end

local function is_covered(asked)
  for name in pairs(asked) do
    if settings.partitions and not lists(settings.partitions, name) then return false end
  end
  return true
end

local function limit_in_minutes(job, asked)
  local minutes = given(job.time_limit, slurm.NO_VAL)
  for _, partition in pairs(asked) do
    minutes = minutes or given(partition.default_time, slurm.NO_VAL) or partition.max_time
  end
  return (not minutes or minutes == 0 or minutes >= slurm.NO_VAL) and UNLIMITED_MINUTES or minutes
end

local function add_hosts(pattern, hosts)
  local before, ranges, after = pattern:match("^(.-)%[(.-)%](.*)$")
  if not before then hosts[pattern] = true return end
  for first, last in ranges:gmatch("(%d+)%-?(%d*)") do
    for number = tonumber(first), tonumber(last == "" and first or last) do
      add_hosts(before .. string.format("%0" .. #first .. ".0f", number) .. after, hosts)
    end
  end
end

-- A host list such as g[01-04,07],c1 as a set.
local expanded = {}
local function hosts_in(list)
  if not expanded[list] then
    local hosts = {}
    local unnested = list:gsub("%b[]", function(ranges) return (ranges:gsub(",", " ")) end)
    for pattern in unnested:gmatch("[^,]+") do add_hosts(pattern, hosts) end
    expanded[list] = hosts
  end
  return expanded[list]
end

-- The hosts of a list that the partition has now, and whether that is all of them. Slurm rejects a job that names
-- a node which has been retired or renamed.
local function still_in(partition, list)
  local present, found, all = hosts_in(partition.nodes or ""), {}, true
  for host in pairs(hosts_in(list)) do
    if present[host] then found[#found + 1] = host else all = false end
  end
  return found, all
end

-- Whether the job is free to run on any one node. The parts of a heterogeneous job must fit side by side.
local function is_movable(job)
  return not (has_any(job, TIED_TO_NODES) or given(job.het_job_offset, slurm.NO_VAL)
    or (given(job.pn_min_tmp_disk, slurm.NO_VAL) or 0) > 0)
end

local function encoded(text)
  return (text:gsub("[^A-Za-z0-9#._-]", function(byte) return string.format("%%%02X", byte:byte()) end))
end

local function series_of(job)
  return encoded(job.user_name or ""), encoded(((job.name or ""):gsub("[0-9]+", "#")))
end

local function expected_seconds(job, minutes, cpus, gpus)
  local limit, user, name = minutes * 60, series_of(job)
  if settings.predictor == "last-two" then
    local row = known.rows["0\t" .. user]
    return row and math.min(row[1], limit) or limit
  elseif settings.predictor ~= "learned" then
    return limit
  end
  local asked = string.format("%.0f", minutes)
  local size = encoded(gpus > 0 and string.format("%.0f gpus", gpus) or string.format("%.0f cpus", cpus))
  local estimate = 0
  for level, key in ipairs({{asked}, {user}, {user, asked}, {user, name, asked}, {user, name, asked, size}}) do
    local row = known.rows[level .. "\t" .. table.concat(key, "\t")]
    if row then estimate = estimate + row[2] * (row[1] - estimate) end
  end
  return math.max(1, math.floor(limit * math.exp(math.min(estimate, 0)) + 0.5))
end

-- Whether Slurm cannot give the job a second node. Without --nodes=1, it may spread tasks and GPUs over several.
local function has_one_node(job)
  if given(job.max_nodes, slurm.NO_VAL) then return job.max_nodes == 1 end
  return request(job) == 1 and (given(job.num_tasks, slurm.NO_VAL) or 1) == 1 and gpus_in(job.tres_per_job) <= 1
    and not given(job.ntasks_per_tres, slurm.NO_VAL16)
end

-- Whether the job says how its tasks must be spread, and so may need more nodes than its size shows.
local function is_laid_out(job)
  for _, field in ipairs(LAYOUT) do
    if given(job[field], slurm.NO_VAL16) then return true end
  end
  return math.floor((job.bitflags or 0) / slurm.SPREAD_JOB) % 2 == 1
end

local function fits_one_node(job, nodes, cpus, gpus)
  -- Nodes that Fallow takes to be alike may differ in other generic resources.
  for _, field in ipairs({"tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task"}) do
    for name in (job[field] or ""):gmatch("gres[:/]([^:=,]+)") do
      if name ~= "gpu" then return false end
    end
  end
  if not has_one_node(job) and (given(job.max_nodes, slurm.NO_VAL) or is_laid_out(job)) then return false end
  local per_gpu = tonumber((job.mem_per_tres or ""):match("gpu[:=](%d+)"))
  local mib = math.max((job.min_mem_per_cpu or 0) * cpus, (per_gpu or 0) * gpus)
  return nodes == 1 and cpus <= (settings.node_cpus or cpus) and gpus <= (settings.node_gpus or gpus)
    and mib <= (settings.node_mib or mib)
end

-- The short pools' nodes that a long job stays off. A pool opens to all once no node like it is left.
local function short_nodes(asked)
  local hosts = {}
  for _, pool in ipairs(settings.short_pools) do
    local kept, has_others = {}, true
    for _, partition in pairs(asked) do
      local found = still_in(partition, pool.nodes)
      for _, host in ipairs(found) do kept[host] = true end
      has_others = has_others and (#found == 0 or #still_in(partition, pool.alike) > 0)
    end
    for host in pairs(has_others and kept or {}) do hosts[#hosts + 1] = host end
  end
  table.sort(hosts)
  return hosts[1] and table.concat(hosts, ",")
end

local function changes_for(job, asked)
  local nodes, cpus, gpus = request(job)
  local minutes = limit_in_minutes(job, asked)
  local expected, changes = expected_seconds(job, minutes, cpus, gpus), {}
  if settings.head_start and (given(job.nice, slurm.NO_VAL) or slurm.NICE_OFFSET) == slurm.NICE_OFFSET then
    local share = math.max(settings.gpus and gpus / settings.gpus or 0, settings.cpus and cpus / settings.cpus or 0)
    if share == 0 then share = settings.nodes and nodes / settings.nodes or 0 end
    local points = math.floor(settings.head_start * (1 - math.sqrt(math.min(1, share * expected / settings.large_s))))
    if points > 0 then changes.nice = slurm.NICE_OFFSET - points end
  end
  -- A held job may outlast a node, and Slurm cannot release one that excludes a node which has gone.
  if settings.short_pools and minutes * 60 > settings.short_s and job.priority ~= 0 then
    changes.exc_nodes = is_movable(job) and fits_one_node(job, nodes, cpus, gpus) and short_nodes(asked) or nil
  end
  return changes, expected
end

-- A minimum on GPUs would hold or reject a job that has only shards. A QOS that is not listed may have one.
local function qos_allows_shards(job, asked)
  if not settings.shard_qos then return true end
  local names = job.qos or job.default_qos
  if not (names or settings.shares_without_qos) then return false end
  for _, partition in pairs(asked) do names = (names or "") .. "," .. (partition.qos or "") end
  for name in (names or ""):lower():gmatch("[^,]+") do
    if not lists(settings.shard_qos, name) then return false end
  end
  return true
end

-- The settings that all of the job's partitions have in common, if each still has all its nodes with shards.
local function shard_partition(asked, gpu_type)
  local common
  for name, partition in pairs(asked) do
    local own
    for _, listed in ipairs(settings.shard_partitions) do own = listed.name == name and listed or own end
    if not (own and select(2, still_in(partition, own.nodes))) then return end
    if gpu_type and not lists(own.types, gpu_type) then return end
    common = common or own
    if own.cpus ~= common.cpus or own.mib ~= common.mib or own.most_mib_per_cpu ~= common.most_mib_per_cpu then return end
  end
  return common
end

-- DefCpuPerGPU and DefMemPerGPU do not apply to shards, so the job must ask for what they would have given it.
-- Nil if it might then get something else.
local function gpu_defaults(job, partition, cpus)
  local fields = {}
  if partition.cpus and not given(job.cpus_per_task, slurm.NO_VAL16) then
    if given(job.threads_per_core, slurm.NO_VAL16) then return end
    -- With a number of tasks, Slurm ignores a higher minimum of CPUs.
    local has_tasks = given(job.num_tasks, slurm.NO_VAL) or given(job.ntasks_per_node, slurm.NO_VAL16)
    if has_tasks and (given(job.min_cpus, slurm.NO_VAL) or 1) < partition.cpus then return end
    cpus = math.max(cpus, partition.cpus, given(job.pn_min_cpus, slurm.NO_VAL16) or 1)
    fields.pn_min_cpus, fields.min_cpus = cpus, cpus
  end
  if not (job.min_mem_per_node or job.min_mem_per_cpu) then
    if partition.mib == false then return end
    fields.min_mem_per_node = partition.mib
  end
  -- Above MaxMemPerCPU, Slurm adds CPUs to a job that asks for its memory itself.
  local per_cpu = job.min_mem_per_cpu or (fields.min_mem_per_node or 0) / cpus
  if per_cpu <= (partition.most_mib_per_cpu or per_cpu) then return fields end
end

-- With shards, a step that asks for a GPU fails, SLURM_GPUS_ON_NODE is not set, and --overcommit gets one CPU.
local function needs_a_whole_gpu(script)
  if script:find("--overcommit", 1, true) or script:find("#SBATCH[^\n]*%s%-O") then return true end
  local commands = script:gsub("\n#[^\n]*", ""):gsub("\\\n", " ")
  if commands:find("SLURM_[%u_]*GPUS") then return true end
  for step in commands:gmatch("srun[^\n]*") do
    if step:find("%-%-[%a-]*gres") or step:find("%-%-[%a-]*gpu") or step:find("%s%-G") then return true end
  end
end

-- If the job asks for one GPU and nothing else that depends on it: the fields that give it so many shards instead.
local function as_shards(job, asked, shards)
  local nodes, cpus, gpus = request(job)
  if nodes > 1 or gpus ~= 1 or job.shared == 0 or not is_movable(job) or has_any(job, TIED_TO_A_WHOLE_GPU) then return end
  if not has_one_node(job) then return end
  -- Steps inherit --gpus-per-node, and that of a plain srun keeps its --gres. They would find no GPU.
  if not job.script or job.environment.SLURM_GPUS_PER_NODE or needs_a_whole_gpu(job.script) then return end
  -- Newer Slurm puts --cpus-per-task in tres_per_task too.
  if given(job.ntasks_per_tres, slurm.NO_VAL16) or (job.tres_per_task or ""):find("gres") then return end
  local prefix, rest = (job.tres_per_node or ""):match("^(gres[:/])gpu([^,]*)$")
  local gpu_type = rest and rest:gsub("[:=]1$", ""):match("^:(.+)")
  local partition = rest and qos_allows_shards(job, asked) and shard_partition(asked, gpu_type)
  local fields = partition and gpu_defaults(job, partition, cpus)
  if not fields then return end
  fields.tres_per_node = string.format("%sshard:%s%.0f", prefix, gpu_type and gpu_type .. ":" or "", shards)
  return fields
end

-- The fields to set, and what to tell the user, if the job is to share a GPU.
local function sharing_for(job, asked)
  local row = known.rows["9\t" .. table.concat({series_of(job)}, "\t")]
  if not row or os.time() - known.as_of > STALE_AFTER_S then return end
  local part = math.max(settings.memory_margin * row[1] / settings.card_mib, row[2])
  local shards, words = math.max(1, math.ceil(settings.shards * part)), " " .. (job.comment or "") .. " "
  local fields = shards <= settings.most_shards and not words:find("%Wfallow:whole%W") and as_shards(job, asked, shards)
  if not fields then return end
  if settings.share == "all" or (settings.share == "asked" and words:find("%Wfallow:share%W")) then
    return fields, string.format("This job shares a GPU, and should keep within %.0f MiB of it. "
      .. "For a whole one, add --comment=fallow:whole", settings.card_mib * shards / settings.shards)
  end
  say(string.format("log only: user %s, job %s", series_of(job)) .. " would get " .. fields.tres_per_node)
end

local function submit(job, partitions)
  refresh()
  local asked = partitions_of(job, partitions)
  if not known or not is_covered(asked) then return end
  -- Both look at the job as it was submitted, and nothing is set until both have ended without an error.
  local changes, expected = changes_for(job, asked)
  local shared, message
  if settings.share then shared, message = sharing_for(job, asked) end
  if settings.mode == "apply" then
    for field, value in pairs(changes) do job[field] = value end
  elseif settings.head_start or settings.short_pools or not settings.share then
    say(string.format("log only: user %s, expected %.0f s, nice %.0f, exclude %s", encoded(job.user_name or ""),
      expected, (changes.nice or slurm.NICE_OFFSET) - slurm.NICE_OFFSET, changes.exc_nodes or "-"))
  end
  for field, value in pairs(shared or {}) do job[field] = value end
  if message then slurm.log_user("%s", message) end
end

-- Wraps the site's slurm_job_submit. Whatever goes wrong here, the job is submitted as the site's function left it.
local function after(site_submit)
  return function(job, partitions, submit_uid)
    local result = site_submit(job, partitions, submit_uid)
    if result == nil or result == slurm.SUCCESS then
      local ok, problem = pcall(submit, job, partitions)
      if not ok then pcall(say, "left a job as it is: " .. tostring(problem)) end
    end
    return result
  end
end

return {after = after}
