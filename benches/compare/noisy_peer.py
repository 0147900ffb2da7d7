"""What one peer's callers see while another peer abuses the same exported service."""

import json
import os
import time

from .contender import Setting
from .load import wrk_command
from .noisy_clients import CANCEL_AFTER_SECONDS, CANCELLING_CALLERS, STALLED_READERS
from .open_loop import CALLS_PER_SECOND, PATIENCE_SECONDS, OpenLoop
from .peers import SLOW_SECONDS, East
from .processes import (
    LOAD_CORE,
    BenchError,
    Command,
    CpuMeter,
    Figures,
    most_urgent_policy,
    python_module,
    set_policy,
)

NOISES = ("flooding", "stalling", "cancelling")
FLOOD_CONNECTIONS = 256
# This is the length of the warm-up, of the noise's onset, and of the recovery after the noise.
TRANSITION_SECONDS = 1


def method(setting: Setting) -> str:
    norths_policy = (
        "North's run under SCHED_RR, so that west cannot delay them."
        if most_urgent_policy() == os.SCHED_RR
        else "This user may not run north's under SCHED_RR, so west can still add some ms to north's p99."
    )
    gateways_policy = (
        "They have equal priorities."
        if setting.has_equal_priorities or most_urgent_policy() != os.SCHED_RR
        else "The sidecar and nginx run under SCHED_RR, which makes the gateway the bottleneck."
    )
    return f"""Noisy peer: east exports nginx through a sidecar and a gateway to north and west, with default
        settings. nginx waits {setting.service_ms} ms before each answer, which is part of every latency and
        so of the ratio. North sends an open loop of {CALLS_PER_SECOND} GET requests a second, and gives up on
        a call after {PATIENCE_SECONDS:g} s. Each round starts fresh processes and divides north's p99 over
        {setting.noise_seconds} noisy seconds by its p99 over the {setting.noise_seconds} quiet seconds before
        them. The first {TRANSITION_SECONDS} s of noise is reported apart, as the onset. Failures count from
        the onset until {TRANSITION_SECONDS} s after the noise. West runs wrk with {FLOOD_CONNECTIONS}
        connections (flooding), has {STALLED_READERS} callers that read nothing of a huge response (stalling),
        or has {CANCELLING_CALLERS} callers that reset each {SLOW_SECONDS * 1e3:.0f} ms request after
        {CANCEL_AFTER_SECONDS * 1e3:.0f} ms (cancelling). East's gateway, sidecar and nginx share one core.
        {gateways_policy} The peers share the other core, where west's load and sidecar run under SCHED_IDLE.
        {norths_policy}
        West's sidecar is an ordinary one, which may itself hold back some of the noise: west_at_app_per_s and
        the CPU figures, in percent of east's core, show how much arrived."""


def noise_command(noise: str, port: int) -> Command:
    if noise == "flooding":
        # The benchmark interrupts wrk long before the hour is over.
        return wrk_command(port, 3600, connections=FLOOD_CONNECTIONS)
    return python_module("noisy_clients", noise, port)


def noise_figures(noise: str, output: str) -> Figures:
    summary = output.splitlines()[-1]
    if noise == "flooding":
        responses, microseconds, errors = map(float, summary.split())
        seconds = microseconds / 1e6
        return {"west_responses_per_s": responses / seconds, "west_errors_per_s": errors / seconds}
    return dict(json.loads(summary))


def measure(east: East, noise: str) -> Figures:
    east.start_clusters()
    # This process makes north's load, so it needs the same priority as north's sidecar.
    set_policy(most_urgent_policy())
    east.callback(set_policy, os.SCHED_OTHER)
    seconds, north = east.setting.noise_seconds, east.enter_context(OpenLoop(east.north.port))
    north.run(TRANSITION_SECONDS)
    quiet = north.run(seconds)
    if quiet.failures:
        raise BenchError(f"{quiet.failures} of north's calls failed before there was any noise")

    proxies = {"gateway": east.gateway, "sidecar": east.sidecar}
    quiet_mib = {name: proxy.mib("VmRSS") for name, proxy in proxies.items()}
    west = east.spawn(noise_command(noise, east.west.port), LOAD_CORE, os.SCHED_IDLE)
    onset = north.run(TRANSITION_SECONDS)

    meters = {name: CpuMeter([proxy]) for name, proxy in proxies.items()}
    requests_before, start = east.requests_received(), time.perf_counter()
    noisy = north.run(seconds)
    # Neither north's calls nor the request for the count itself came from west.
    from_west = east.requests_received() - requests_before - (len(noisy.latencies) - noisy.failures) - 1
    elapsed = time.perf_counter() - start
    cpu = {f"{name}_cpu_pct": 100 * meter.seconds() / elapsed for name, meter in meters.items()}

    west_figures = noise_figures(noise, west.interrupt())
    recovery = north.run(TRANSITION_SECONDS)
    east.west.check_alive()
    figures = {
        "p99_ratio": noisy.percentile_ms(99) / quiet.percentile_ms(99),
        "failures": onset.failures + noisy.failures + recovery.failures,
        "quiet_p99_ms": quiet.percentile_ms(99),
        "noisy_p99_ms": noisy.percentile_ms(99),
        "onset_p99_ms": onset.percentile_ms(99),
        **west_figures,
        "west_at_app_per_s": from_west / elapsed,
        **cpu,
    }
    for name, proxy in proxies.items():
        peak = proxy.mib("VmHWM")
        figures |= {f"{name}_peak_mib": peak, f"{name}_added_mib": peak - quiet_mib[name]}
    return figures
