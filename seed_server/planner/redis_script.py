"""The store's steps in Lua, which Redis runs atomically and on its own clock, so planners' clocks may differ.

The script takes a JSON list of steps, each a name and its arguments, and answers with a JSON list.
"""

from seed_server.planner.store import KIND_PREFIX, LEAST_COST

# Change the version with the meaning of any key, so that two releases can share a server during an upgrade.
KEY_PREFIX = "rfork:v1:"

SCRIPT = (
    f"local PREFIX, KIND, LEAST_COST = '{KEY_PREFIX}', '{KIND_PREFIX}', {LEAST_COST}"
    + """
local RECORDS = PREFIX .. 'records'        -- hash: name to record
local FILINGS = PREFIX .. 'filings'        -- hash: name to its cost and pools
local NAMES = PREFIX .. 'names'            -- sorted by name, for paging
local SEEDS_DUE = PREFIX .. 'seeds-due'    -- sorted by deadline
local USED = PREFIX .. 'used'              -- sum of the costs
local POOL = PREFIX .. 'pool:'             -- one for each pool, sorted by load
local KINDS = PREFIX .. 'kinds'            -- set of pool names
local CLAIMS = PREFIX .. 'claims'          -- hash: name to holder
local CLAIMS_DUE = PREFIX .. 'claims-due'  -- sorted by deadline
local REPORTS = PREFIX .. 'reports'        -- hash: name to record
local STAMPS = PREFIX .. 'reports-due'     -- sorted by stamp: a deadline in milliseconds, made unique
local REPORTS_USED = PREFIX .. 'reports-used'

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function filing_of(name)
  local filing = redis.call('HGET', FILINGS, name)
  return filing and cjson.decode(filing)
end

local function drop(name, filing)
  redis.call('ZREM', SEEDS_DUE, name)
  redis.call('ZREM', NAMES, name)
  redis.call('HDEL', RECORDS, name)
  if not filing then return end
  redis.call('HDEL', FILINGS, name)
  if redis.call('DECRBY', USED, filing.cost) <= 0 then redis.call('DEL', USED) end
  for _, pool in ipairs(filing.pools) do
    redis.call('ZREM', POOL .. pool, name)
    if redis.call('EXISTS', POOL .. pool) == 0 then redis.call('SREM', KINDS, pool) end
  end
end

local function free(name)
  redis.call('HDEL', CLAIMS, name)
  redis.call('ZREM', CLAIMS_DUE, name)
end

local function drop_report(name)
  local size = redis.call('HSTRLEN', REPORTS, name)
  redis.call('ZREM', STAMPS, name)
  if redis.call('HDEL', REPORTS, name) == 0 then return end
  if redis.call('DECRBY', REPORTS_USED, math.max(size, LEAST_COST)) <= 0 then redis.call('DEL', REPORTS_USED) end
end

local function sweep_reports(capacity)
  while true do
    local oldest = redis.call('ZRANGE', STAMPS, 0, 0, 'WITHSCORES')
    local fit = tonumber(redis.call('GET', REPORTS_USED) or 0) <= capacity
    if not oldest[1] or (fit and tonumber(oldest[2]) > 1000 * now) then return end
    drop_report(oldest[1])
  end
end

local steps = {}

function steps.put(name, record, loads, cost, lifetime, capacity)
  local old = filing_of(name)
  if (redis.call('GET', USED) or 0) - (old and old.cost or 0) + cost > capacity then return false end
  drop(name, old)
  local pools = {}
  for pool, load in pairs(loads) do
    pools[#pools + 1] = pool
    redis.call('ZADD', POOL .. pool, load, name)
    if pool:sub(1, #KIND) == KIND then redis.call('SADD', KINDS, pool) end
  end
  redis.call('HSET', RECORDS, name, record)
  redis.call('HSET', FILINGS, name, cjson.encode({cost = cost, pools = pools}))
  redis.call('ZADD', NAMES, 0, name)
  redis.call('ZADD', SEEDS_DUE, now + lifetime, name)
  redis.call('INCRBY', USED, cost)
  return true
end

function steps.remove(name)
  drop(name, filing_of(name))
  return true
end

function steps.record(name)
  return redis.call('HGET', RECORDS, name)
end

function steps.page(after, count)
  local page = {}
  for _, name in ipairs(redis.call('ZRANGEBYLEX', NAMES, '(' .. after, '+', 'LIMIT', 0, count)) do
    local record = redis.call('HGET', RECORDS, name)
    if record then page[#page + 1] = {name, record} end
  end
  return page
end

function steps.pick(pool, count, charge)
  local names = redis.call('ZRANGE', POOL .. pool, 0, count - 1)
  if charge then
    for place, name in ipairs(names) do redis.call('ZINCRBY', POOL .. pool, 1 / place, name) end
  end
  return names
end

function steps.kinds(count)
  return redis.call('SRANDMEMBER', KINDS, count)
end

function steps.claim(name, candidate, lifetime, renew, capacity)
  local holder = redis.call('HGET', CLAIMS, name)
  if not holder and redis.call('HLEN', CLAIMS) >= capacity then return false end
  if holder and not (renew and holder == candidate) then return holder end
  redis.call('HSET', CLAIMS, name, candidate)
  redis.call('ZADD', CLAIMS_DUE, now + lifetime, name)
  return candidate
end

function steps.holders(names)
  local holders = {}
  for place, name in ipairs(names) do holders[place] = redis.call('HGET', CLAIMS, name) end
  return holders
end

function steps.expiry(name)
  return redis.call('ZSCORE', CLAIMS_DUE, name)
end

function steps.resign(name, holder)
  if redis.call('HGET', CLAIMS, name) ~= holder then return false end
  free(name)
  return true
end

function steps.keep_report(name, record, lifetime, capacity)
  local last = redis.call('ZREVRANGE', STAMPS, 0, 0, 'WITHSCORES')[2] or 0
  drop_report(name)
  redis.call('HSET', REPORTS, name, record)
  redis.call('ZADD', STAMPS, math.max(math.floor(1000 * (now + lifetime)), last + 1), name)
  redis.call('INCRBY', REPORTS_USED, math.max(#record, LEAST_COST))
  sweep_reports(capacity)
  return true
end

function steps.reports(before, count, capacity)
  sweep_reports(capacity)
  local page, found = {}, redis.call('ZREVRANGEBYSCORE', STAMPS, before, '-inf', 'WITHSCORES', 'LIMIT', 0, count)
  for place = 1, #found, 2 do
    local record = redis.call('HGET', REPORTS, found[place])
    if record then page[#page + 1] = {found[place + 1], record} end
  end
  return page
end

for _, name in ipairs(redis.call('ZRANGEBYSCORE', SEEDS_DUE, '-inf', now)) do drop(name, filing_of(name)) end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', CLAIMS_DUE, '-inf', now)) do free(name) end
local answers = {}
for place, step in ipairs(cjson.decode(ARGV[1])) do answers[place] = steps[step[1]](unpack(step, 2)) end
return cjson.encode(answers)
"""
)
