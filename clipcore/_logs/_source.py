from clipcore._logs._files import InputFile as Source  # noqa: F401 FORWARD
from clipcore._logs._files import open_input as opened  # noqa: F401 FORWARD
