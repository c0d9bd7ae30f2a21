# Docker's programs and group. The supervisor starts the daemon itself, once the
# disk is mounted and daemon.json is in place.
{ pkgs, ... }:

{
  environment.systemPackages = [
    pkgs.docker
    pkgs.iptables
  ];

  users.groups.docker.members = [ "agent" ];
}
