-- For wrk: counts the replies that differ from the first argument, and ends with a line of JSON.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  right, wrong = args[1], 0
end

function response(status, headers, body)
  if status ~= 200 or body ~= right then wrong = wrong + 1 end
end

function done(summary)
  local errors = summary.errors
  local count = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do count = count + thread:get("wrong") end
  print(string.format('{"requests": %d, "seconds": %f, "wrong": %d}', summary.requests, summary.duration / 1e6, count))
end
