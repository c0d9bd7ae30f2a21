# What a login shell would set, for commands that start without one.
let
  system = "/run/current-system/sw";
in
{
  PATH = "/run/wrappers/bin:${system}/bin";
  EDITOR = "nano";
  LOCALE_ARCHIVE = "${system}/lib/locale/locale-archive";
  NIX_LD = "${system}/share/nix-ld/lib/ld.so";
  NIX_LD_LIBRARY_PATH = "${system}/share/nix-ld/lib";
  TERMINFO_DIRS = "${system}/share/terminfo";
  TZDIR = "/etc/zoneinfo";
  # Keeps a shell from replacing PATH and the sandbox's `env` with defaults.
  __NIXOS_SET_ENVIRONMENT_DONE = "1";
}
