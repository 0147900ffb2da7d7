-- For wrk: requests, microseconds and errors, on one line.
done = function(summary)
  local errors = summary.errors
  print(summary.requests, summary.duration, errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
