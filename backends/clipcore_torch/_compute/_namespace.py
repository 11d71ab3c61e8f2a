from clipcore_torch._compute._arrays import TorchNamespace as EagerNamespace  # noqa: F401 FORWARD
