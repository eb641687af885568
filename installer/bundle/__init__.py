"""The double-click installers. Only the standard library may be imported here."""
