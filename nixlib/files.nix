# The one virtiofs device whose subfolders are the sandbox's shares, for the
# hypervisors that start through microvm-run. Its names are relative to the
# launcher's working folder, which keeps host paths out of the flake.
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
