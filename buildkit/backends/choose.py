"""Picks the backend for a project."""

from buildkit.backends.api import Backend, BuildContext


def backend_for(context: BuildContext) -> Backend:
    # Only here, as a rebuild that finds a stored build should not pay for the import.
    if context.project.makes_wheel:
        from buildkit.backends.wheel.backend import WheelBackend

        return WheelBackend(context)
    from buildkit.backends.cmake.backend import CMakeBackend

    return CMakeBackend(context)
