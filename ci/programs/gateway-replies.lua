-- A wrk script that checks every response body. wrk does not match a response to its request, so the upstream
-- returns the request's path in the x-path header.

local threads = {}
local paths = { "/small.txt", "/stable/sized/", "/stable/chunked/", "/flaky/sized/", "/flaky/chunked/" }

-- Global, so that `done` can read them with `thread:get`.
correct_count = 0
rejected_count = 0
incorrect_count = 0

function setup(thread)
    table.insert(threads, thread)
end

function request()
    local path = paths[math.random(#paths)]
    return wrk.format("GET", path:sub(-1) == "/" and path .. math.random(300) or path)
end

function response(status, headers, body)
    local path = headers["x-path"]
    local expected = path and path:rep(tonumber(path:match("%d+$"))) or "small\n"
    if status == 200 and body == expected then
        correct_count = correct_count + 1
    elseif (status == 500 or status == 502 or status == 504) and (body or "") == "" then
        rejected_count = rejected_count + 1
    else
        incorrect_count = incorrect_count + 1
    end
end

function done()
    for _, thread in ipairs(threads) do
        print(("bodies: %d correct, %d rejected, %d incorrect"):format(
            thread:get("correct_count"), thread:get("rejected_count"), thread:get("incorrect_count")))
    end
end
