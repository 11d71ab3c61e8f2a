from clipcore._logs._files import LogError  # noqa: F401 FORWARD
