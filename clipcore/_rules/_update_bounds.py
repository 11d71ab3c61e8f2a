from clipcore._rules._clip_update import max_share_far_over as filled_share  # noqa: F401 FORWARD
