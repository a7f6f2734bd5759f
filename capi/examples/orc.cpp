// A send in x86-64 code that LLVM 14's ORC compiles into its own memory. scripts/recipes runs it.
#include <llvm/AsmParser/Parser.h>
#include <llvm/ExecutionEngine/JITLink/x86_64.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>

#include "toy_vm.hpp"

using namespace llvm;
using namespace llvm::jitlink;
using namespace llvm::orc;

// Each send calls a function of its own, which nothing defines. Its number is the site's.
static const char *const SOURCE = R"(
    declare i64 @send.0(i8*)

    define i64 @area_plus_one(i8* %shape) {
        %area = notail call i64 @send.0(i8* %shape)
        %sum = add i64 %area, 1
        ret i64 %sum
    })";

struct SendFinder : ObjectLinkingLayer::Plugin {
    std::vector<std::pair<size_t, uintptr_t>> sends; // A site's number, and a branch.
    std::vector<ExecutorAddrRange> code;

    template <class Visit> static void for_each_send(LinkGraph &graph, Visit visit) {
        for (Block *block : graph.blocks())
            for (Edge &edge : block->edges()) {
                StringRef name = edge.getTarget().getName();
                size_t site;
                if (name.consume_front("send.") && to_integer(name, site)) visit(*block, edge, site);
            }
    }

    void modifyPassConfig(MaterializationResponsibility &, LinkGraph &,
                          PassConfiguration &passes) override {
        // Any target will do until the call is attached. A local one needs no lookup or PLT stub.
        passes.PrePrunePasses.push_back([](LinkGraph &graph) {
            for_each_send(graph, [&](Block &block, Edge &edge, size_t) {
                if (edge.getKind() != x86_64::BranchPCRel32) fail("a send is not a direct call");
                Symbol &callee = edge.getTarget();
                if (!callee.isDefined())
                    graph.makeDefined(callee, block, 0, 0, Linkage::Strong, Scope::Local, false);
            });
            return Error::success();
        });
        passes.PostFixupPasses.push_back([this](LinkGraph &graph) {
            for_each_send(graph, [&](Block &block, Edge &edge, size_t site) {
                // The relocation is the call's operand, which follows one byte of opcode.
                sends.push_back({site, block.getFixupAddress(edge).getValue() - 1});
            });
            // Only addresses are kept, since the graph is freed once it has been linked.
            for (Section &section : graph.sections())
                if ((section.getMemProt() & MemProt::Exec) != MemProt::None && section.blocks_size() > 0)
                    code.push_back(SectionRange(section).getRange());
            return Error::success();
        });
    }

    Error notifyFailed(MaterializationResponsibility &) override { return Error::success(); }
    Error notifyRemovingResources(ResourceKey) override { return Error::success(); }
    void notifyTransferringResources(ResourceKey, ResourceKey) override {}
};

int main() {
    ToyVm vm;
    picache_site *sites[] = {vm.area_site};
    ExitOnError or_exit;
    InitializeNativeTarget();
    InitializeNativeTargetAsmPrinter();

    // The large code model would call through a register, which cannot be attached.
    auto machine = or_exit(JITTargetMachineBuilder::detectHost());
    machine.setCodeModel(CodeModel::Small).setRelocationModel(Reloc::PIC_);
    auto plugin = std::make_unique<SendFinder>();
    SendFinder &found = *plugin;
    LLJITBuilder builder;
    builder.setJITTargetMachineBuilder(machine);
    builder.setObjectLinkingLayerCreator([&](ExecutionSession &session, const Triple &) {
        auto layer = std::make_unique<ObjectLinkingLayer>(session);
        layer->addPlugin(std::move(plugin));
        return layer;
    });
    auto jit = or_exit(builder.create());

    auto context = std::make_unique<LLVMContext>();
    SMDiagnostic diagnostic;
    auto module = parseAssemblyString(SOURCE, diagnostic, *context);
    if (!module) fail(diagnostic.getMessage().str().c_str());
    or_exit(jit->addIRModule({std::move(module), std::move(context)}));
    uintptr_t entry = or_exit(jit->lookup("area_plus_one")).getAddress();

    // ORC's pages have no writable alias.
    picache_writer_fn writer;
    must(picache_writer_changing_protection(&writer));
    std::vector<picache_attachment *> attachments;
    for (auto [site, branch] : found.sends)
        must(picache_site_attach_foreign(sites[site], branch, writer, nullptr,
                                         &attachments.emplace_back()));
    for (const ExecutorAddrRange &range : found.code)
        must(picache_engine_publish(vm.engine, range.Start.getValue(), range.size()));

    vm.check(reinterpret_cast<Method>(entry));

    // Detaching writes to the code, so it comes before the JIT frees that.
    for (picache_attachment *attachment : attachments) picache_attachment_free(attachment);
}
