// The init of the benchmarks' bare guest. It loads the kernel modules of its initramfs, if there are any, and powers
// off. Two kernel parameters change that:
//
//   stay=1       print "ready" and idle, instead of powering off
//   supervise=1  mount the disk, load the firewall, bring up the network, and start tinysupervisor
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// check ends the guest unless a step has succeeded.
static void check(int succeeded, const char *step) {
	if (!succeeded) {
		perror(step);
		exit(1);
	}
}

// map_file returns the content of a file, and stores its length in size.
static void *map_file(const char *path, off_t *size) {
	int fd = open(path, O_RDONLY);
	*size = lseek(fd, 0, SEEK_END);
	void *content = mmap(NULL, *size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0);
	close(fd);
	return content;
}

// load_module leaves out the module's last byte, which hides its signature. The supervisor skips that slow check too.
static void load_module(const char *path) {
	off_t size;
	void *image = map_file(path, &size);
	check(syscall(SYS_init_module, image, size - 1, "") == 0 || errno == EEXIST || errno == ENODEV, path);
	munmap(image, size);
	unlink(path);
}

static void mount_at(const char *source, const char *target, const char *type, const char *options) {
	mkdir(target, 0755);
	check(mount(source, target, type, 0, options) == 0, target);
}

static void mount_file_systems(void) {
	mount_at("proc", "/proc", "proc", "");
	mount_at("sysfs", "/sys", "sysfs", "");
	mount_at("devtmpfs", "/dev", "devtmpfs", "");
	mount_at("/dev/vda", "/disk", "ext4", "noinit_itable");
	check(symlink("usr/lib", "/lib") == 0 && symlink("usr/lib64", "/lib64") == 0, "/lib");
	check(symlink("disk", "/etc") == 0, "/etc"); // for ld.so.cache
}

// load_firewall sends the kernel the netlink messages that the benchmark has put on the disk.
static void load_firewall(void) {
	off_t size;
	void *batch = map_file("/disk/firewall", &size);
	int netfilter = socket(AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER);
	check(write(netfilter, batch, size) == size, "the firewall");
	char error;
	check(recv(netfilter, &error, 1, MSG_DONTWAIT) < 0, "the firewall was refused");
}

// bring_up gives a network interface an address, and enables it.
static void bring_up(const char *name, const char *address) {
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	struct ifreq request = {0};
	snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
	*(struct sockaddr_in *)&request.ifr_addr = (struct sockaddr_in){AF_INET, 0, {inet_addr(address)}};
	check(ioctl(control, SIOCSIFADDR, &request) == 0, name);
	request.ifr_flags = IFF_UP;
	check(ioctl(control, SIOCSIFFLAGS, &request) == 0, name);
}

// become_supervisor replaces this process with tinysupervisor, which the benchmark has packed beside the modules.
static void become_supervisor(void) {
	glob_t found = {0};
	check(glob("/modules/*/*tinysupervisor", 0, NULL, &found) == 0, "finding tinysupervisor");
	check(execl(found.gl_pathv[0], "tinysupervisor", NULL) == 0, "starting tinysupervisor");
}

int main(void) {
	glob_t modules = {0};
	glob("/modules/*/*.ko", 0, NULL, &modules);
	for (size_t i = 0; i < modules.gl_pathc; i++) {
		load_module(modules.gl_pathv[i]);
	}
	printf("loaded %zu modules\n", modules.gl_pathc);

	if (getenv("supervise") != NULL) {
		mount_file_systems();
		load_firewall();
		bring_up("lo", "127.0.0.1");
		bring_up("eth0", "10.0.2.15");
		become_supervisor();
	}
	if (getenv("stay") != NULL) {
		puts("ready");
		pause();
	}
	return reboot(RB_POWER_OFF);
}
