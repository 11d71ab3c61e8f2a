from clipcore_torch._origin._recording import ForwardRecorder as Calls  # noqa: F401 FORWARD
