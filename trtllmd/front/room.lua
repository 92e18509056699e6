-- Where a request waits while no server is up. One that finds a server never comes here.

local TICK = 50 -- ms
local TOO_MANY = "too%20many%20requests%20are%20waiting%3A%20"
local routes = Map.new("routes.map", Map._str)
local totals = {}

local function now()
    local time = core.now()
    return time.sec * 1000 + time.usec // 1000
end

-- With the pid, it tells this worker from every other.
local born = now()

local rooms, share = 0, nil

-- A waiting request takes two of HAProxy's connections. Half of them are kept for the rest.
local function fair_share()
    share = share or core.get_info().Maxconn // 4 // math.max(rooms, 1)
    return share
end

core.register_init(function()
    for name in pairs(core.backends) do
        if name:match("^http:") then
            rooms = rooms + 1
        end
    end
end)

local function terms(route)
    local text = routes:lookup(route) or "0,0,1,no%20server%20is%20ready"
    local hold, most, retry_after, reason = text:match("^(%d+),(%d+),(%d+),(.*)$")
    return tonumber(hold), tonumber(most), retry_after, reason
end

local function waiting(txn, route)
    return txn.f:sc0_conn_cur() - (txn.c:table_conn_cur("out:" .. route, "rooms") or 0)
end

local function is_true(sample)
    return sample == true or sample == 1
end

local function decoded(text)
    return (text:gsub("%%(%x%x)", function(hex)
        return string.char(tonumber(hex, 16))
    end))
end

-- Triton's clients need the error to be a string, and OpenAI's read an object.
local function error_body(txn, status, sentence)
    local text = sentence:gsub('["\\]', "\\%0")
    if ((txn:get_var("txn.path") or "") .. "/"):match("^/v2/") then
        return ('{"error":"%s"}'):format(text)
    end
    local kind = status < 500 and "invalid_request_error" or "server_error"
    return ('{"error":{"message":"%s","type":"%s","param":null,"code":%d}}'):format(text, kind, status)
end

local SENTENCES = {
    ["414"] = "the URL is longer than 32 KiB",
    ["431"] = "the headers are larger than 80 KiB, or have more than 1,000 fields",
    ["502"] = "the server gave no valid answer",
    ["503"] = "the server does not answer",
}

core.register_fetches("error", function(txn, status)
    return error_body(txn, tonumber(status), SENTENCES[status])
end)

local function refuse(txn, retry_after, reason)
    txn:set_var("txn.retry_after", retry_after)
    txn:set_var("txn.reason", reason)
    txn:set_var("txn.body", error_body(txn, 503, decoded(reason)))
end

-- Sets txn.reason to refuse the request, or txn.waited to let it go on.
core.register_action("hold", { "http-req" }, function(txn, route, backend)
    totals[route] = totals[route] or { refused = 0, waits = 0, ms = 0 }
    local total = totals[route]
    -- The time that it has already waited in a worker that a reload replaced.
    local before = txn.sf:req_hdr("trtllmd-waited")
    local waited = #before < 12 and tonumber(before:match("^%d+$") or "") or 0
    local admitted = waited > 0
    while txn.f:be_conn_free(backend) ~= -1 do
        local hold, most, retry_after, reason = terms(route)
        local full = not admitted and waiting(txn, route) > math.min(most, fair_share())
        if waited >= hold or full then
            total.refused = total.refused + 1
            refuse(txn, retry_after, waited < hold and TOO_MANY .. reason or reason)
            return
        end
        if is_true(txn.f:stopping()) then
            break
        end
        if not admitted then
            admitted, total.waits = true, total.waits + 1
        end
        local began = now()
        core.msleep(math.min(TICK, hold - waited))
        -- core.now() does not jump with the wall clock.
        local slept = math.max(1, now() - began)
        waited, total.ms = waited + slept, total.ms + slept
    end
    txn:set_var("txn.waited", waited)
end, 2)

-- Refusals are services, since HAProxy discards the rest of a request that a service has answered.
-- `http-request return` would cut off a client that is still sending, before it hears the reason.
core.register_service("refuse_http", "http", function(applet)
    local body = applet:get_var("txn.body")
    applet:set_status(503)
    applet:add_header("content-type", "application/json")
    applet:add_header("x-content-type-options", "nosniff")
    applet:add_header("retry-after", applet:get_var("txn.retry_after"))
    applet:add_header("content-length", #body)
    applet:start_response()
    applet:send(body)
end)

core.register_service("refuse_grpc", "http", function(applet)
    applet:set_status(200)
    applet:add_header("content-type", "application/grpc")
    applet:add_header("grpc-status", "14") -- UNAVAILABLE
    applet:add_header("grpc-message", applet:get_var("txn.reason"))
    applet:add_header("content-length", "0")
    applet:start_response()
end)

core.register_cli({ "show", "rooms" }, "show rooms : totals of the waiting rooms", function(applet)
    local lines = { "born " .. born .. "\n" }
    for route, total in pairs(totals) do
        lines[#lines + 1] = ("room %s %d %d %d\n"):format(route, total.refused, total.waits, total.ms)
    end
    applet:send(table.concat(lines))
end)
