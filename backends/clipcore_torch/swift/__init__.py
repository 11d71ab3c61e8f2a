"""clipcore's guard as a plugin of ms-swift, whose path `python -m clipcore_torch.swift` prints.

```sh
swift sft --external_plugins "$(python -m clipcore_torch.swift)" --callbacks clipcore_guard ...
```

The optional variable `CLIPCORE_GUARD` holds the arguments of
`clipcore_torch.transformers.GuardCallback` in YAML, as in `{recover: {every: 100}}`.
"""
