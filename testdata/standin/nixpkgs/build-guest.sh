#!/usr/bin/env bash
# Makes a small guest in the shape of a NixOS one, from the host's own programs: a
# root in memory, a read-only store disk, and systemd with vivarium's unit.
set -euo pipefail
: "${out:?}" "${kernel:?}" "${modules:?}" "${nft:?}" "${unit:?}" "${script:?}" "${wantedBy:?}" "${kernelModules:?}" "${packages:?}"
release=$(basename "$modules")

# copy ROOT PROGRAM... puts programs and their libraries at their own paths.
copy() {
	local root=$1 file
	shift
	for file in "$@" $(ldd "$@" 2>/dev/null | grep -o '/[^ :]*' | sort -u); do
		cp -Ln --parents "$file" "$root" 2>/dev/null || [ -e "$root$file" ]
	done
}

skeleton() {
	mkdir -p "$1"/usr/{bin,sbin,lib,lib64} "$1"/{dev,etc,proc,sys,run}
	ln -s usr/bin usr/sbin usr/lib usr/lib64 "$1"
}

# module_files NAME... lists the files to load for some modules, in order.
module_files() {
	modprobe -C /dev/null -d tree -S "$release" -a --show-depends "$@" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'
}

mkdir -p "$out" tree/lib/modules
ln -s "$modules" "tree/lib/modules/$release"
cp "$kernel" "$out/bzImage"

skeleton store
copy store /usr/lib/systemd/systemd /usr/lib/systemd/systemd-{journald,modules-load} "$nft" "$(command -v modprobe)" \
	/usr/bin/{bash,sh,cat,tar,id,df,ls,hostname,sleep,ln,mkdir,stat,sync,true}
[ ! -e /usr/lib/systemd/systemd-executor ] || copy store /usr/lib/systemd/systemd-executor
case $packages in *-nix\ * | *-nix)
	copy store "$(command -v nix)"
	install -D "$(command -v nix)" store/usr/lib/nix/nix
	;;
esac
case $packages in *-git\ * | *-git)
	# shellcheck disable=SC2046 # a list
	copy store $(cd /usr/bin && printf '/usr/bin/%s ' busybox bwrap cmp cp curl cut echo env find git grep head mktemp mv printf rm sed setsid stty tee touch tr tty unshare wc xargs yes) \
		$(find /usr/lib -maxdepth 2 -name 'libnss_*' -o -maxdepth 2 -name 'libgcc_s.so.1')
	;;
esac
mkdir -p store/usr/sw/bin "store/usr/lib/modules/$release"
for package in $packages; do cp -P "$package"/bin/* store/usr/sw/bin; done
for program in store/usr/bin/* store/usr/sbin/*; do ln -sf "${program#store}" store/usr/sw/bin; done
cp "$modules"/modules.* "store/usr/lib/modules/$release"
# shellcheck disable=SC2086 # a list
for file in $(module_files $kernelModules crc32c_generic nft_ct nft_reject_inet); do
	install -D "$file" "store/usr/lib/modules/$release/${file#*/"$release"/}"
done

units=store/etc/systemd/system
mkdir -p "$units/$wantedBy.wants" "$units"/sysinit.target.wants store/etc/modules-load.d
cp "$unit" "$units/vivarium-guest.service"
printf %s "$script" >store/etc/vivarium-guest.sh
ln -s ../vivarium-guest.service "$units/$wantedBy.wants"
printf '[Unit]\nAllowIsolate=yes\n' | tee "$units"/{multi-user,sysinit}.target >/dev/null
cp /usr/lib/systemd/system/systemd-journald.{service,socket} /usr/lib/systemd/system/systemd-modules-load.service "$units"
ln -s ../systemd-journald.service ../systemd-modules-load.service "$units/sysinit.target.wants"
tr ' ' '\n' <<<"$kernelModules" >store/etc/modules-load.d/nixos.conf
printf 'root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n' >store/etc/passwd
printf 'root:x:0:\nagent:x:1000:\n' >store/etc/group
printf 'PS1="\\u@\\h:\\w\\$ "\n' >store/etc/profile
echo ID=standin >store/etc/os-release
mkfs.erofs --quiet --all-root "$out/store.erofs" store

skeleton initrd
copy initrd "$(command -v busybox)"
mkdir initrd/modules
number=10
for file in $(module_files virtio_pci virtio_blk crc32c_generic erofs virtiofs); do
	case $file in
	*.xz) xz -dc "$file" ;;
	*.zst) zstd -dc "$file" ;;
	*) cat "$file" ;;
	esac >"initrd/modules/$((number++)).ko"
done
cat >initrd/init <<EOF
#!$(command -v busybox) sh
set -e
busybox mount -t devtmpfs dev /dev
for module in /modules/*; do busybox insmod \$module; done
busybox mkdir -p /store /root
busybox mount -t erofs -o ro /dev/vda /store
busybox mount -t tmpfs -o mode=755 root /root
cd /root
busybox mkdir -p usr dev proc sys run var/log home
busybox mkdir -m 1777 tmp
busybox cp -a /store/etc /store/bin /store/sbin /store/lib /store/lib64 .
busybox mount -o bind /store/usr usr
busybox mount -t tmpfs -o mode=755 run run
busybox mkdir run/current-system
busybox ln -s /usr/sw run/current-system/sw
exec busybox switch_root . /usr/lib/systemd/systemd
EOF
chmod +x initrd/init
(cd initrd && find . | cpio --quiet -o -H newc -R 0:0) >"$out/initrd"
