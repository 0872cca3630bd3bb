"""The options of the public functions, each defined once, as a field of its function's dataclass.

The function's signature, the command's flags and the job file's keys are all derived from those fields.
These modules import no library, so that the help and a wrong call are answered at once.
"""
