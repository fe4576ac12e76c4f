// Compiles SPIR-V compute shaders with the first Vulkan device, and fails if one needs too many vector registers.
//
// Usage: count_registers LIMIT FILE...
// It is meant for Mesa's RADV with RADV_FORCE_FAMILY set, which compiles for an AMD GPU that need not be there.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

// A uniform, and then the most storage buffers that a shader of the library has.
#define BINDINGS 9

#define CHECK(call)                                                \
    do {                                                           \
        VkResult result = (call);                                  \
        if (result < VK_SUCCESS) {                                 \
            fprintf(stderr, "%s failed with %d\n", #call, result); \
            exit(2);                                               \
        }                                                          \
    } while (0)

static VkDevice open_device(void) {
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo instance_info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkInstance instance;
    CHECK(vkCreateInstance(&instance_info, NULL, &instance));
    uint32_t count = 1;
    VkPhysicalDevice adapter;
    CHECK(vkEnumeratePhysicalDevices(instance, &count, &adapter));
    if (count == 0) {
        fprintf(stderr, "there is no Vulkan device\n");
        exit(2);
    }

    float priority = 1;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &priority};
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR features = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, .pipelineExecutableInfo = VK_TRUE};
    const char *extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    VkDeviceCreateInfo device_info = {
        VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .pNext = &features, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
        .enabledExtensionCount = 1, .ppEnabledExtensionNames = &extension};
    VkDevice device;
    CHECK(vkCreateDevice(adapter, &device_info, NULL, &device));
    return device;
}

static VkPipelineLayout make_layout(VkDevice device) {
    VkDescriptorSetLayoutBinding bindings[BINDINGS];
    for (uint32_t index = 0; index < BINDINGS; index++) {
        VkDescriptorType type = index == 0 ? VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
        bindings[index] = (VkDescriptorSetLayoutBinding){index, type, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    }
    VkDescriptorSetLayoutCreateInfo set_info = {
        VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = BINDINGS, .pBindings = bindings};
    VkDescriptorSetLayout set;
    CHECK(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set));
    VkPipelineLayoutCreateInfo layout_info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1, .pSetLayouts = &set};
    VkPipelineLayout layout;
    CHECK(vkCreatePipelineLayout(device, &layout_info, NULL, &layout));
    return layout;
}

// The file's name is its entry point's, followed by a hyphen.
static VkPipeline compile(VkDevice device, VkPipelineLayout layout, const char *path) {
    static uint32_t words[1 << 20];
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(2);
    }
    size_t bytes = fread(words, 1, sizeof words, file);
    fclose(file);
    VkShaderModuleCreateInfo module_info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = bytes, .pCode = words};
    VkShaderModule module;
    CHECK(vkCreateShaderModule(device, &module_info, NULL, &module));

    char entry[64] = "";
    sscanf(strrchr(path, '/') ? strrchr(path, '/') + 1 : path, "%63[^-]", entry);
    VkComputePipelineCreateInfo pipeline_info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR, .layout = layout,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = entry}};
    VkPipeline pipeline;
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &pipeline_info, NULL, &pipeline));
    return pipeline;
}

static unsigned long statistic(VkDevice device, VkPipeline pipeline, const char *name) {
    PFN_vkGetPipelineExecutableStatisticsKHR get =
        (PFN_vkGetPipelineExecutableStatisticsKHR)vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR");
    VkPipelineExecutableInfoKHR executable = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, .pipeline = pipeline};
    VkPipelineExecutableStatisticKHR statistics[64];
    uint32_t count = 64;
    for (uint32_t index = 0; index < count; index++) {
        statistics[index] = (VkPipelineExecutableStatisticKHR){.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR};
    }
    CHECK(get(device, &executable, &count, statistics));
    for (uint32_t index = 0; index < count; index++) {
        if (strcmp(statistics[index].name, name) == 0) return statistics[index].value.u64;
    }
    fprintf(stderr, "the driver reports no \"%s\"; is it RADV?\n", name);
    exit(2);
}

int main(int count, char **arguments) {
    if (count < 3) {
        fprintf(stderr, "usage: %s LIMIT FILE...\n", arguments[0]);
        return 2;
    }
    unsigned long limit = strtoul(arguments[1], NULL, 10);
    VkDevice device = open_device();
    VkPipelineLayout layout = make_layout(device);
    int status = 0;
    for (int index = 2; index < count; index++) {
        VkPipeline pipeline = compile(device, layout, arguments[index]);
        unsigned long registers = statistic(device, pipeline, "VGPRs"), scratch = statistic(device, pipeline, "Scratch size");
        int fits = registers <= limit && scratch == 0;
        printf("%s: %lu registers, %lu bytes of scratch memory%s\n", arguments[index], registers, scratch, fits ? "" : ": TOO MANY");
        status |= !fits;
    }
    return status;
}
