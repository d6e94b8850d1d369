-- Fallow's submit module. It only logs what it would do until `mode` is "apply". Shards have their own switch, `share`.
-- slurmctld reads this file when it loads job_submit.lua: after an edit here, touch that file.
local settings = {
  mode = "log",
  folder = "/etc/slurm",      -- holds slurm.conf and fallow-table.tsv
--SETTINGS
}

local UNLIMITED_MINUTES = 365 * 24 * 60
local CHECK_EVERY_S, STALE_AFTER_S = 60, 7 * 24 * 3600
local TIED_TO_A_WHOLE_GPU = {
  "tres_per_socket", "cpus_per_tres", "mem_per_tres", "tres_bind", "tres_freq", "req_nodes", "features", "reservation",
}
local known, checked_at, soft_limits_are_safe

local function say(text)
  slurm.log_info("%s", "fallow: " .. text)
end

local function given(value, unset)
  if value ~= nil and value ~= unset then return value end
end

-- The table is read as text and never run. Its first line ends in a checksum, and its last line counts the rows.
local function read_table(file, header)
  local as_of, soft, checksum = header:match("^fallow%-table\t1\t(%d+)\t([01])\t(%d+)$")
  if not as_of then return nil end
  local rows, count, sum = {}, 0, 0
  for line in file:lines() do
    if line == "end\t" .. count and sum == tonumber(checksum) then
      return {header = header, as_of = tonumber(as_of), soft = soft == "1", rows = rows}
    end
    local key, value, pull = line:match("^(%d\t.*)\t(%-?%d+%.%d+)\t([01]%.%d+)$")
    if not key then return nil end
    value, pull = tonumber(value), tonumber(pull)
    rows[key], count = {value, pull}, count + 1
    sum = (sum * 31 + math.floor(value * 10000 + 0.5) + 7 * math.floor(pull * 10000 + 0.5) + #key) % 2147483647
  end
end

-- The last SchedulerParameters in a file or those that it includes, or else `options`.
local function scheduler_parameters(path, options, depth)
  local file = depth < 10 and io.open(path:sub(1, 1) == "/" and path or settings.folder .. "/" .. path)
  if not file then return options end
  local text = (file:read("*a") or ""):gsub("#[^\n]*", ""):gsub("\\%s*\n", "")
  file:close()
  for line in text:gmatch("[^\r\n]+") do
    local included = line:match('^%s*[Ii][Nn][Cc][Ll][Uu][Dd][Ee]%s+"?([^%s"]+)')
    if included then options = scheduler_parameters(included, options, depth + 1) end
    options = line:lower():match("schedulerparameters%s*=(.*)") or options
  end
  return options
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
  -- Without this option, Slurm would cut a job's real limit to its TimeMin.
  soft_limits_are_safe = known and settings.soft_margin and known.soft
    and scheduler_parameters("slurm.conf", "", 0):find("time_min_as_soft_limit", 1, true)
  if known and settings.soft_margin and not soft_limits_are_safe then
    say("no soft limits until slurm.conf has time_min_as_soft_limit, and `fallow predict` has seen Slurm run with it")
  end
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

local function asks_for(job, name, partition)
  return job.partition and lists(job.partition, name) or (not job.partition and partition.flag_default == 1)
end

local function is_covered(job, partitions)
  for name, partition in pairs(partitions or {}) do
    if settings.partitions and asks_for(job, name, partition) and not lists(settings.partitions, name) then
      return false
    end
  end
  return true
end

-- The job's limit in minutes, and whether it is the user's own and within its partitions' maximum.
local function limit_of(job, partitions)
  local minutes = given(job.time_limit, slurm.NO_VAL)
  local is_own = minutes ~= nil
  for name, partition in pairs(partitions or {}) do
    if asks_for(job, name, partition) then
      minutes = minutes or given(partition.default_time, slurm.NO_VAL) or partition.max_time
      is_own = is_own and minutes <= partition.max_time
    end
  end
  if not minutes or minutes == 0 or minutes >= slurm.NO_VAL then return UNLIMITED_MINUTES, false end
  return minutes, is_own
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

local function changes_for(job, partitions)
  local nodes, cpus, gpus = request(job)
  local minutes, is_own_limit = limit_of(job, partitions)
  local expected, changes = expected_seconds(job, minutes, cpus, gpus), {}
  if settings.head_start and (given(job.nice, slurm.NO_VAL) or slurm.NICE_OFFSET) == slurm.NICE_OFFSET then
    local share = math.max(settings.gpus and gpus / settings.gpus or 0, settings.cpus and cpus / settings.cpus or 0)
    if share == 0 then share = settings.nodes and nodes / settings.nodes or 0 end
    local points = math.floor(settings.head_start * (1 - math.sqrt(math.min(1, share * expected / settings.large_s))))
    if points > 0 then changes.nice = slurm.NICE_OFFSET - points end
  end
  if soft_limits_are_safe and is_own_limit and not given(job.time_min, slurm.NO_VAL) then
    local soft = math.ceil(settings.soft_margin * expected / 60)
    if soft < minutes and not job.reservation then changes.time_min = soft end
  end
  if settings.short_nodes and minutes * 60 > settings.short_s and nodes == 1 then
    -- A job that is tied to certain nodes, or spreads over several, might no longer fit.
    local is_free = not (job.exc_nodes or job.req_nodes or job.features or job.reservation)
    if is_free and cpus <= (settings.node_cpus or cpus) and gpus <= (settings.node_gpus or gpus) then
      changes.exc_nodes = settings.short_nodes
    end
  end
  return changes, expected
end

-- If the job asks for one GPU and nothing else that depends on it: that request as shards, less their number.
local function as_shards(job, partitions)
  local nodes, _, gpus = request(job)
  if nodes > 1 or gpus ~= 1 or job.shared == 0 then return end
  -- Steps inherit --gpus and --gpus-per-node, and that of a plain srun keeps its --gres. They would find no GPU.
  if not job.script or job.tres_per_job or job.environment.SLURM_GPUS_PER_NODE then return end
  if (job.ntasks_per_tres or slurm.NO_VAL16) ~= slurm.NO_VAL16 then return end
  -- Newer Slurm puts --cpus-per-task here too.
  if (job.tres_per_task or ""):find("gres") then return end
  for _, field in ipairs(TIED_TO_A_WHOLE_GPU) do
    if job[field] then return end
  end
  for name, partition in pairs(partitions or {}) do
    if settings.shard_partitions and asks_for(job, name, partition) and not lists(settings.shard_partitions, name) then
      return
    end
  end
  local prefix, rest = (job.tres_per_node or ""):match("^(gres[:/])gpu([^,]*)$")
  local gpu_type = rest and rest:gsub("[:=]1$", ""):match("^:(.+)")
  if not rest or (gpu_type and not lists(settings.shard_types or "", gpu_type)) then return end
  return prefix .. "shard:" .. (gpu_type and gpu_type .. ":" or "")
end

local function share(job, partitions)
  local row, asked = known.rows["9\t" .. table.concat({series_of(job)}, "\t")], as_shards(job, partitions)
  if not (row and asked) or os.time() - known.as_of > STALE_AFTER_S then return end
  local part = math.max(settings.memory_margin * row[1] / settings.card_mib, row[2])
  local shards, words = math.max(1, math.ceil(settings.shards * part)), " " .. (job.comment or "") .. " "
  if shards > settings.most_shards or words:find("%Wfallow:whole%W") then return end
  asked = asked .. string.format("%.0f", shards)
  if settings.share == "all" or (settings.share == "asked" and words:find("%Wfallow:share%W")) then
    job.tres_per_node = asked
    slurm.log_user("%s", string.format("This job shares a GPU, and should keep within %.0f MiB of it. "
      .. "For a whole one, add --comment=fallow:whole", settings.card_mib * shards / settings.shards))
  else
    say(string.format("log only: user %s, job %s", series_of(job)) .. " would get " .. asked)
  end
end

local function submit(job, partitions)
  refresh()
  if not known or not is_covered(job, partitions) then return end
  local changes, expected = changes_for(job, partitions)
  if settings.mode == "apply" then
    for field, value in pairs(changes) do job[field] = value end
  elseif settings.head_start or settings.soft_margin or settings.short_nodes or not settings.share then
    say(string.format("log only: user %s, expected %.0f s, nice %.0f, time_min %s, exclude %s",
      encoded(job.user_name or ""), expected, (changes.nice or slurm.NICE_OFFSET) - slurm.NICE_OFFSET,
      changes.time_min or "-", changes.exc_nodes or "-"))
  end
  if settings.share then share(job, partitions) end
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
