from clipcore._guard._snapshot_memory import SnapshotFile as FileSlot  # noqa: F401 FORWARD
from clipcore._guard._snapshot_memory import SnapshotMemory as Slot  # noqa: F401 FORWARD
from clipcore._guard._snapshot_memory import prepare_folder as prepare_folder  # noqa: F401 FORWARD
