# The virtiofs device whose subdirectories are the sandbox's shares, for people
# who start the guest with microvm.nix's own launcher. Its names are relative to
# that launcher's working directory, which keeps host paths out of the flake.
{
  microvm.shares = [
    {
      proto = "virtiofs";
      tag = "vivarium";
      socket = "files.sock";
      source = "files";
      mountPoint = "/run/vivarium/files";
    }
  ];

  # The supervisor mounts it.
  fileSystems."/run/vivarium/files".options = [ "noauto" ];
}
