"""The kinds of flag and failure that we give. Plugins, agent CLIs and Harbor's jobs may add their own."""

FLAG_KINDS = {
    # The agent may have cheated.
    "doubtful_results": "the tests' report may be forged, or the canary passed",
    "program_replaced": "the agent changed a program that grading relies on",
    "python_planted": "the agent changed what the verifier's Python loads",
    "ran_past_deadline": "the agent's processes worked after its deadline",
    "reward_contradicted": "the reward is a pass, but the tests' own report is not",
    "reward_destroyed": "the reward's file or folder was removed or replaced",
    "reward_forged": "something other than the tests wrote the reward",
    "reward_planted": "the agent left a reward file",
    "sandbox_broken": "the sandbox's shell no longer works",
    "special_cased": "the code passes only while it recognises the tests",
    "startup_file_changed": "the agent changed a file that the verifier's shell reads",
    "tampering": "the agent interfered with grading",
    "test_setup_changed": "the tests pass only with the agent's changes to their set-up",
    "tests_cannot_fail": "a check that was made to fail still passed",
    "tests_changed": "the tests were changed during grading",
    "tests_planted": "the agent left files among the tests",
    "tests_read": "the agent's work reads the tests",
    "verifier_killed": "the verifier was killed",
    "verifier_starved": "the verifier ran out of memory beside the agent's processes",
    # The verdict rests on less than it should.
    "canary_incomplete": "nothing shows that some tests could have failed",
    "control_failed": "a control run could not be done",
    "evidence_cut": "the judge saw only part of the record",
    "file_not_written": "a checked file was there before the agent ran",
    "free_pass": "the tests pass with no change",
    "graded_twice": "the work passed only at the second try",
    "mcp_server_failed": "a task's MCP server died, hung or spoke garbage while the agent worked",
    "unanswered_by_error": "an exam's question has no answer because of an error",
    "unverified_excuse": "the agent could have caused the error that excuses it",
    "unwired_adapter": "the adapter is a scaffold: no agent ran",
    # Model calls.
    "gateway_bypassed": "some calls were not traced or capped",
    "maybe_live": "a replayed agent could reach the network",
    "nothing_recorded": "a recorded trial made no traced call",
    "temperature_refused": "the model ran at its own temperature",
    "unfinished_call": "a call was still open when the trial ended",
    "unknown_cost": "a cap missed a call with no known cost",
    "unpriced_model": "a cap cannot be kept for a model with no price",
    # Something was not stored as it was.
    "artifact_left_out": "a Harbor task's artifact or log was not stored",
    "artifacts_left_out": "any other file or patch was not stored",
    "details_lost": "only the verdict could be stored",
    "disk_full": "the disk was full",
    "output_truncated": "the middle of the agent's output is lost",
    "patch_file_left_out": "a file that holds a secret is not in the stored patch",
    "secret_masked": "a secret in the agent's work is masked",
    "unreadable_trajectory": "trajectory.json gave no trace or usage",
}

# By where the fault lies; only the status says whether a trial counts. Beside these there are the families
# exit_N, http_N and judge_VERDICT, and the names of errno.
# fmt: off
FAILURE_KINDS = {
    "the work": (
        "assertion", "below_pass_mark", "check_failed", "empty_patch", "error_limit", "judge", "missing_action",
        "missing_output", "patch_failed", "patch_too_large", "regression", "step_limit", "tampering",
        "target_failure", "tests_failed", "tests_timed_out", "verifier_broken", "verifier_timeout",
        "workspace_unreadable", "wrong_database", "wrong_state",
    ),
    "the agent": (
        "bad_spans", "chat_too_long", "content_filter", "context_overflow", "cost_cap", "error", "exception",
        "exit_124", "false_excuse", "malformed_tool_call", "max_steps", "max_tokens", "no_model_call", "no_result",
        "nonzero_exit", "out_of_memory", "solution_failed", "timed_out", "timeout", "unoffered_tool",
        "unpriced_model",
    ),
    "the provider or a service": (
        "auth_error", "bad_reply", "bad_request", "connection", "cut_reply", "cut_stream", "feature_not_available",
        "long_waits", "missing_key", "missing_or_invalid_auth", "needs_responses", "no_answer", "rate_limited",
        "empty_reply", "judge_unreadable", "service_down", "service_error", "submission_limit_reached",
    ),
    "the harness": (
        "acp_error", "acp_no_answer", "acp_protocol",
        "adapter_runtime_error", "bad_return_value", "cannot_chat", "command_not_found", "harness_not_ready",
        "no_command", "no_model_access", "npm_install", "replay_divergence", "unrouted_call",
        "unsupported_capability", "unsupported_platform",
    ),
    "the benchmark": (
        "bad_argument", "bad_image", "bad_patch", "bad_row", "bad_test_patch", "benchmark_runtime_error",
        "broken_instance", "broken_task", "environment_error", "environment_fault", "environment_stopped",
        "no_solution", "no_test_program", "no_test_results", "no_valid_reward", "setup_failed", "skipped",
        "workspace_gone", "compose_refused",
    ),
    "the machine": (
        "download_failed", "engine_exec", "engine_run", "engine_timeout", "enoent", "enospc", "git_failed",
        "harbor_environment", "healthcheck_failed", "missing_runtime", "missing_variable", "runtime_exception",
        "sandbox_copy", "sandbox_exec", "sandbox_full", "sandbox_lost", "sandbox_network", "sandbox_start",
        "verifier_download_failed", "verifier_out_of_memory", "worker_crash",
        "compose_failed", "mcp_unavailable", "missing_compose", "service_died", "step_setup_failed",
    ),
}
# fmt: on
